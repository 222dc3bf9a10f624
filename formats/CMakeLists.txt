fpemu_library(formats)
target_link_libraries(fpemu_formats PUBLIC fmt::fmt
                      PRIVATE hwy::hwy nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
fpemu_tests(formats fpemu::formats)
