# Without both back ends there is only the entry point, which says what is missing.
target_sources(fpemu_gpu PRIVATE src/run_and_check.cc)
if(NOT FPEMU_CUDA OR NOT FPEMU_VULKAN)
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real 100-real 120-real)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 17)
find_package(CUDAToolkit REQUIRED)

add_library(fpemu_interop_kernels OBJECT src/compare.cu)
target_sources(fpemu_gpu PRIVATE src/cross_checker.cc src/shared_buffer.cc
               $<TARGET_OBJECTS:fpemu_interop_kernels>)

fpemu_tests(interop fpemu::gpu fpemu_test_cases CUDA::toolkit)
if(TARGET CUDA::cublas)
  fpemu_benchmarks(interop fpemu::gpu CUDA::cublas)
endif()
