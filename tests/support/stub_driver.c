/* A libcuda.so.1 that loads nothing and runs nothing, so that Triton's real launcher works with no
 * GPU. It counts the launches. */

#include <cuda.h>

int num_launches;

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **args, void **extra) {
  num_launches++;
  return CUDA_SUCCESS;
}

/* Every host address passes for a device's. */
CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute attribute, CUdeviceptr address) {
  *(CUdeviceptr *)answer = address;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)&num_launches;
  return CUDA_SUCCESS;
}

/* Triton asks only about limits. This one is high enough for shared memory and for threads. */
#define LIMIT 49152

CUresult cuDeviceGetAttribute(int *answer, CUdevice_attribute attribute, CUdevice device) {
  *answer = LIMIT;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *answer, CUfunction_attribute attribute, CUfunction f) {
  *answer = LIMIT;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = (CUmodule)&num_launches;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *f, CUmodule module, const char *name) {
  *f = (CUfunction)&num_launches;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }
