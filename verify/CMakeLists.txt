fpemu_library(verify)
target_link_libraries(fpemu_verify PUBLIC fpemu::ops
                      PRIVATE "$<BUILD_INTERFACE:Eigen3::Eigen;nlohmann_json::nlohmann_json>")
fpemu_use_highway(fpemu_verify)
fpemu_tests(verify fpemu::verify Eigen3::Eigen nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
fpemu_benchmarks(verify fpemu::verify)
