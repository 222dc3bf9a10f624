fpemu_library(formats)
target_link_libraries(fpemu_formats PUBLIC fmt::fmt
                      PRIVATE hwy::hwy nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX ZLIB::ZLIB)

fpemu_tests(formats fpemu::formats hwy::hwy OpenMP::OpenMP_CXX)
if(FPEMU_TESTS)
  # One test compares with the host conversions in these headers.
  find_package(CUDAToolkit QUIET)
  if(CUDAToolkit_FOUND)
    target_include_directories(formats_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  endif()
endif()
fpemu_benchmarks(formats fpemu::formats OpenMP::OpenMP_CXX)
