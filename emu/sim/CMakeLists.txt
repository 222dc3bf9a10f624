fpemu_library(sim)
target_link_libraries(fpemu_sim PUBLIC fpemu::emu PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
fpemu_tests(sim fpemu::sim OpenMP::OpenMP_CXX)
add_subdirectory(runtime)
