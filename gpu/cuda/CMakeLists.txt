include(CheckLanguage)
if(NOT DEFINED FPEMU_CUDA)
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER)
  set(found ON)
endif()
option(FPEMU_CUDA "Build the CUDA kernels and engine (default: where nvcc is found)" ${found})
if(NOT FPEMU_CUDA)
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)  # they are named for each file below
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake knows it only from 3.25.2 on
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
find_package(CUDAToolkit 12.8 REQUIRED)

# A library of its own, so that only this folder has to know the language.
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS src/*.cu)
add_library(fpemu_cuda_kernels OBJECT ${kernels})
target_include_directories(fpemu_cuda_kernels PRIVATE src ${PROJECT_SOURCE_DIR}/formats/include
                           ${PROJECT_SOURCE_DIR}/emu/include)
# The first lets device code call the shared definitions; the second keeps their roundings.
target_compile_options(fpemu_cuda_kernels PRIVATE --expt-relaxed-constexpr --fmad=false)

# Machine code for the listed GPUs, and PTX for the driver to compile on any other, and to simulate.
function(fpemu_cuda_targets file)
  list(TRANSFORM ARGN PREPEND "--generate-code=")
  set_source_files_properties(src/${file}.cu PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()
foreach(file repack engine/scalar_sums engine/finish engine/compare)
  fpemu_cuda_targets(${file} "arch=compute_75,code=[sm_80,sm_90,sm_100,sm_120,compute_75]")
endforeach()
fpemu_cuda_targets(selftest/sweep "arch=compute_75,code=[sm_90,compute_75]")
foreach(file kernels/gemv kernels/mma_gemm engine/widen engine/native_sums engine/aligned_sums)
  fpemu_cuda_targets(${file} "arch=compute_80,code=[sm_80,sm_90,sm_100,sm_120,compute_80]")
endforeach()
fpemu_cuda_targets(engine/proven_sums "arch=compute_80,code=[sm_80,compute_80]"
                   "arch=compute_90,code=[sm_90,sm_100,sm_120,compute_90]")
foreach(file kernels/wgmma_gemm selftest/probe_wgmma engine/native_fp8_sums)
  fpemu_cuda_targets(${file} "arch=compute_90a,code=[sm_90a,compute_90a]")
endforeach()
fpemu_cuda_targets(selftest/probe_tcgen05 "arch=compute_100a,code=[sm_100a,compute_100a]")
fpemu_cuda_targets(selftest/probe_scaled_mma "arch=compute_120a,code=[sm_120a,compute_120a]")
fpemu_cuda_targets(selftest/probe_mma "arch=compute_75,code=sm_75" "arch=compute_80,code=[sm_80,compute_80]"
                   "arch=compute_89,code=[sm_89,sm_90,sm_100,sm_120,compute_89]")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
target_sources(fpemu_gpu PRIVATE ${sources} $<TARGET_OBJECTS:fpemu_cuda_kernels>)
target_include_directories(fpemu_gpu PRIVATE src)
target_compile_definitions(fpemu_gpu PUBLIC FPEMU_HAS_CUDA)
# By path, since imported targets are not visible outside this folder. Being static, the runtime
# lets the program start without a driver.
target_include_directories(fpemu_gpu SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
get_target_property(runtime CUDA::cudart_static IMPORTED_LOCATION)
target_link_libraries(fpemu_gpu PRIVATE $<BUILD_INTERFACE:${runtime}>
                      $<INSTALL_INTERFACE:CUDA::cudart_static> ${CMAKE_DL_LIBS})

fpemu_tests(cuda fpemu::gpu fpemu_test_cases CUDA::toolkit)
if(TARGET CUDA::cublas)
  fpemu_benchmarks(cuda fpemu::gpu CUDA::cublas)
  if(TARGET cuda_bench)
    target_include_directories(cuda_bench PRIVATE src)
  endif()
endif()
