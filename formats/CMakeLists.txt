fpemu_library(formats)
target_link_libraries(fpemu_formats PUBLIC fmt::fmt
                      PRIVATE OpenMP::OpenMP_CXX ZLIB::ZLIB
                      $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
fpemu_use_highway(fpemu_formats)

fpemu_tests(formats fpemu::formats OpenMP::OpenMP_CXX ZLIB::ZLIB)
if(FPEMU_TESTS)
  fpemu_use_highway(formats_test)
  # One test compares with the host conversions in these headers.
  find_package(CUDAToolkit QUIET)
  if(CUDAToolkit_FOUND)
    target_include_directories(formats_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  endif()
endif()
fpemu_benchmarks(formats fpemu::formats OpenMP::OpenMP_CXX)
