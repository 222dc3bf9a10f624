fpemu_library(sim)
target_link_libraries(fpemu_sim PUBLIC fpemu::emu)
fpemu_tests(sim fpemu::sim OpenMP::OpenMP_CXX)
