fpemu_library(verify)
target_link_libraries(fpemu_verify PUBLIC fpemu::emu
                      PRIVATE Eigen3::Eigen hwy::hwy nlohmann_json::nlohmann_json)
fpemu_tests(verify fpemu::verify Eigen3::Eigen nlohmann_json::nlohmann_json)
fpemu_benchmarks(verify fpemu::verify)
