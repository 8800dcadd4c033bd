// cuBLAS's column-major products, with the argument checks that its manual lists.
// With STANDIN_TF32 set, F32 operands lose their low bits, as on a misconfigured GPU.
#include <cstdlib>
#include <vector>

#include "numbers.h"
#include "standin.h"

using namespace standin;

extern "C" {
#include "../internal/cublas/abi.h"
blas_get_property cublasGetProperty;
blas_create cublasCreate_v2;
blas_destroy cublasDestroy_v2;
blas_set_stream cublasSetStream_v2;
blas_set_math_mode cublasSetMathMode;
blas_status_string cublasGetStatusString;
blas_gemm cublasGemmEx;
blas_gemm_each cublasGemmBatchedEx;
blas_gemm_batched cublasGemmStridedBatchedEx;
}

namespace {

enum Status { SUCCESS = 0, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };

struct Handle {
    int card;
    CUstream_st *stream;
};

// IN_TABLE, as a stride, says that data lists the address of each matrix of a batch.
constexpr int64_t IN_TABLE = INT64_MIN;

// Matrix is op(X), of `rows` by `columns`.
struct Matrix {
    const void *data;
    int op, type;
    int64_t ld, stride, rows, columns;

    bool valid() const { return (op == BLAS_OP_N || op == BLAS_OP_T) && ld >= std::max<int64_t>(1, op == BLAS_OP_N ? rows : columns); }
    size_t size() const { return type == BLAS_R_32F ? 4 : 2; }

    Matrix of_batch(int i) const {
        Matrix one = *this;
        if (stride != IN_TABLE) {
            one.data = (const char *)data + size() * i * stride;
            return one;
        }
        const void *const *entry = (const void *const *)data + i;
        check_access(entry, sizeof *entry, sizeof *entry);
        check_access(one.data = *entry, size(), 16);
        return one;
    }

    char *at(int64_t row, int64_t column) const {
        return (char *)data + size() * (op == BLAS_OP_N ? row + column * ld : column + row * ld);
    }

    // unpack checks the bounds and returns the elements, column by column.
    std::vector<float> unpack(uint32_t f32_mask = ~0u) const {
        check_access(at(0, 0), at(rows - 1, columns - 1) - at(0, 0) + size(), size());
        std::vector<float> values(rows * columns);
        for (int64_t column = 0; column < columns; column++) {
            for (int64_t row = 0; row < rows; row++) {
                const char *element = at(row, column);
                values[column * rows + row] = type == BLAS_R_32F   ? as_float(*(uint32_t *)element & f32_mask)
                                              : type == BLAS_R_16F ? from_f16(*(uint16_t *)element)
                                                                   : from_bf16(*(uint16_t *)element);
            }
        }
        return values;
    }

    void set(int64_t row, int64_t column, float value) const {
        if (type == BLAS_R_32F) *(float *)at(row, column) = value;
        else *(uint16_t *)at(row, column) = type == BLAS_R_16F ? to_f16(value) : to_bf16(value);
    }
};

__attribute__((optimize("O3"))) void add_scaled(float *sums, const float *column, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i++) sums[i] += column[i] * factor;
}

void multiply(Matrix a, Matrix b, Matrix c, float alpha, float beta, uint32_t f32_mask) {
    const std::vector<float> left = a.unpack(f32_mask), right = b.unpack(f32_mask), before = c.unpack();
    for (int64_t column = 0; column < c.columns; column++) {
        std::vector<float> sums(c.rows);
        for (int64_t k = 0; k < b.rows; k++) add_scaled(sums.data(), &left[k * a.rows], right[column * b.rows + k], c.rows);
        for (int64_t row = 0; row < c.rows; row++) {
            c.set(row, column, alpha * sums[row] + (beta == 0 ? 0 : beta * before[column * c.rows + row]));
        }
    }
}

int queue_products(const Call &call, void *handle, Matrix a, Matrix b, Matrix c, const void *alpha, const void *beta, int batch,
                   int compute, int algorithm) {
    if (c.rows < 1 || c.columns < 1 || b.rows < 1 || batch < 1 || !a.valid() || !b.valid() || !c.valid()) return INVALID_VALUE;
    const bool is_float = a.type == BLAS_R_32F || a.type == BLAS_R_16F || a.type == BLAS_R_16BF;
    const bool in_tf32 = compute == BLAS_COMPUTE_32F_FAST_TF32 && a.type == BLAS_R_32F;
    if (!is_float || b.type != a.type || (c.type != a.type && c.type != BLAS_R_32F) || algorithm != BLAS_GEMM_DEFAULT ||
        (compute != BLAS_COMPUTE_32F && compute != BLAS_COMPUTE_32F_PEDANTIC && !in_tf32)) {
        return NOT_SUPPORTED;
    }
    if (count_launch(call.card)) return EXECUTION_FAILED;
    const uint32_t f32_mask = in_tf32 || getenv("STANDIN_TF32") ? ~0u << 13 : ~0u;
    enqueue(call, ((Handle *)handle)->stream, [=, alpha = *(const float *)alpha, beta = *(const float *)beta] {
        for (int i = 0; i < batch; i++) multiply(a.of_batch(i), b.of_batch(i), c.of_batch(i), alpha, beta, f32_mask);
    });
    return SUCCESS;
}

}  // namespace

int cublasGetProperty(int property, int *value) {
    const int version = setting("STANDIN_CUBLAS_VERSION", 12040);
    *value = property == BLAS_MAJOR_VERSION ? version / 1000 : version % 1000 / 10;
    return SUCCESS;
}

int cublasCreate_v2(void **handle) {
    Call call(__func__);
    *handle = new Handle{call.card, nullptr};
    track(call.card, "cuBLAS handle", 1);
    return SUCCESS;
}

int cublasDestroy_v2(void *handle) {
    Call call(__func__);
    track(((Handle *)handle)->card, "cuBLAS handle", -1);
    delete (Handle *)handle;
    return SUCCESS;
}

int cublasSetStream_v2(void *handle, void *stream) {
    ((Handle *)handle)->stream = (CUstream_st *)stream;
    return SUCCESS;
}

int cublasSetMathMode(void *handle, int mode) { return mode == BLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION ? SUCCESS : INVALID_VALUE; }

const char *cublasGetStatusString(int status) {
    return status == INVALID_VALUE ? "invalid value" : status == EXECUTION_FAILED ? "execution failed" : "not supported";
}

int cublasGemmStridedBatchedEx(void *handle, int op_a, int op_b, int m, int n, int k, const void *alpha,
                               const void *a, int type_a, int lda, long long stride_a,
                               const void *b, int type_b, int ldb, long long stride_b, const void *beta,
                               void *c, int type_c, int ldc, long long stride_c, int batch, int compute, int algorithm) {
    if (batch > 1 && stride_c < int64_t(n - 1) * ldc + m) die("the results of a batched product overlap");
    return queue_products(Call(__func__), handle, {a, op_a, type_a, lda, stride_a, m, k}, {b, op_b, type_b, ldb, stride_b, k, n},
                          {c, BLAS_OP_N, type_c, ldc, stride_c, m, n}, alpha, beta, batch, compute, algorithm);
}

int cublasGemmBatchedEx(void *handle, int op_a, int op_b, int m, int n, int k, const void *alpha,
                        const void *const *a, int type_a, int lda, const void *const *b, int type_b, int ldb, const void *beta,
                        void *const *c, int type_c, int ldc, int batch, int compute, int algorithm) {
    return queue_products(Call(__func__), handle, {a, op_a, type_a, lda, IN_TABLE, m, k}, {b, op_b, type_b, ldb, IN_TABLE, k, n},
                          {c, BLAS_OP_N, type_c, ldc, IN_TABLE, m, n}, alpha, beta, batch, compute, algorithm);
}

int cublasGemmEx(void *handle, int op_a, int op_b, int m, int n, int k, const void *alpha, const void *a, int type_a, int lda,
                 const void *b, int type_b, int ldb, const void *beta, void *c, int type_c, int ldc, int compute, int algorithm) {
    return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, type_a, lda, 0, b, type_b, ldb, 0, beta,
                                      c, type_c, ldc, 0, 1, compute, algorithm);
}
