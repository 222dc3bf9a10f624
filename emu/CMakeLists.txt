fpemu_library(emu)
target_link_libraries(fpemu_emu PUBLIC fpemu::formats PRIVATE hwy::hwy OpenMP::OpenMP_CXX)
fpemu_tests(emu fpemu::emu hwy::hwy OpenMP::OpenMP_CXX)
