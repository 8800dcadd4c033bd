/* The part of cuBLAS's interface that requant uses, which is the same in versions 12 and 13.
 * Declaring it here spares every build the download of the library. Each enum is an int. */
#pragma once

enum { BLAS_STATUS_ALLOC_FAILED = 3 };
enum { BLAS_MAJOR_VERSION = 0, BLAS_MINOR_VERSION = 1 };
enum { BLAS_OP_N = 0, BLAS_OP_T = 1 };
enum { BLAS_R_32F = 0, BLAS_R_16F = 2, BLAS_R_16BF = 14 };
enum { BLAS_COMPUTE_32F = 68, BLAS_COMPUTE_32F_PEDANTIC = 69, BLAS_COMPUTE_32F_FAST_TF32 = 77 };
enum { BLAS_GEMM_DEFAULT = -1 };
enum { BLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16 };

typedef int blas_get_property(int property, int *value);
typedef int blas_create(void **handle);
typedef int blas_destroy(void *handle);
typedef int blas_set_stream(void *handle, void *stream);
typedef int blas_set_math_mode(void *handle, int mode);
typedef const char *blas_status_string(int status);

typedef int blas_gemm(void *handle, int op_a, int op_b, int m, int n, int k, const void *alpha,
                      const void *a, int type_a, int lda,
                      const void *b, int type_b, int ldb, const void *beta,
                      void *c, int type_c, int ldc,
                      int compute, int algorithm);

/* a, b and c are tables of addresses, in the GPU's memory. */
typedef int blas_gemm_each(void *handle, int op_a, int op_b, int m, int n, int k, const void *alpha,
                           const void *const *a, int type_a, int lda,
                           const void *const *b, int type_b, int ldb, const void *beta,
                           void *const *c, int type_c, int ldc,
                           int batch, int compute, int algorithm);

typedef int blas_gemm_batched(void *handle, int op_a, int op_b, int m, int n, int k, const void *alpha,
                              const void *a, int type_a, int lda, long long stride_a,
                              const void *b, int type_b, int ldb, long long stride_b, const void *beta,
                              void *c, int type_c, int ldc, long long stride_c,
                              int batch, int compute, int algorithm);
