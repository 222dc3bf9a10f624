add_library(fpemu_testing STATIC testing.cc)
target_include_directories(fpemu_testing PUBLIC .)
target_compile_definitions(fpemu_testing PRIVATE FPEMU_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                           PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(fpemu_testing PUBLIC doctest::doctest)
fpemu_options(fpemu_testing)
