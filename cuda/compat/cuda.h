/* gorgonia.org/cu calls seven functions that CUDA 13 replaced. The driver still exports the older ones, so this
 * header, placed first on the include path, names them again. Any cuda.h from 12.0 on then gives the same symbols. */
#ifndef REQUANT_COMPAT_CUDA_H
#define REQUANT_COMPAT_CUDA_H

#include_next <cuda.h>

#if CUDA_VERSION >= 13000
#undef cuCtxCreate
#undef cuMemAdvise
#undef cuMemPrefetchAsync
#undef cuGraphAddDependencies
#undef cuGraphGetEdges
#undef cuDeviceGetUuid
#undef cuEventElapsedTime
#define cuCtxCreate cuCtxCreate_v2
CUresult cuCtxCreate_v2(CUcontext *, unsigned int, CUdevice);
CUresult cuMemAdvise(CUdeviceptr, size_t, CUmem_advise, CUdevice);
CUresult cuMemPrefetchAsync(CUdeviceptr, size_t, CUdevice, CUstream);
CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode *, const CUgraphNode *, size_t);
CUresult cuGraphGetEdges(CUgraph, CUgraphNode *, CUgraphNode *, size_t *);
CUresult cuDeviceGetUuid(CUuuid *, CUdevice);
CUresult cuEventElapsedTime(float *, CUevent, CUevent);
#endif

#endif
