// Compiles a kernel with NVRTC, and runs its machine code through the driver.
#include <cuda.h>
#include <nvrtc.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

int main(int /*count*/, char** words) {
  const char* source =
      "extern \"C\" __global__\nvoid square(int* x) { x[threadIdx.x] = threadIdx.x * threadIdx.x; "
      "}";
  const char* option = "--gpu-architecture=sm_100a";
  nvrtcProgram program = nullptr;
  nvrtcCreateProgram(&program, source, "square.cu", 0, nullptr, nullptr);
  nvrtcCompileProgram(program, 1, &option);
  size_t size = 0;
  nvrtcGetCUBINSize(program, &size);
  std::vector<char> image(size);
  nvrtcGetCUBIN(program, image.data());

  CUcontext context = nullptr;
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  CUdeviceptr squares = 0;
  cuInit(0);
  cuDevicePrimaryCtxRetain(&context, 0);
  cuCtxSetCurrent(context);
  cuModuleLoadData(&module, image.data());
  cuModuleGetFunction(&kernel, module, "square");
  cuMemAlloc(&squares, 8 * sizeof(int));
  void* arguments[] = {&squares};
  cuLaunchKernel(kernel, 1, 1, 1, std::stoi(words[1]), 1, 1, 0, nullptr, arguments, nullptr);
  int last = 0;
  cuMemcpyDtoH(&last, squares + 7 * sizeof(int), sizeof(last));
  std::printf("%d\n", last);
}
