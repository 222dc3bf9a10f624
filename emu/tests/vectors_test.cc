// Outputs of real GPUs and of the published model, through the unit table and both CPU engines.
#include "cases.h"
#include "testing.h"

namespace fpemu {
namespace {

void CheckFolder(const std::string& name) {
  CheckVectors(name, {MakeReferenceEngine().get(), MakeCpuEngine().get()});
}

TEST_CASE("every output captured from hardware is reproduced") { CheckFolder("hardware"); }
TEST_CASE("every output of the published model is reproduced") { CheckFolder("model"); }

}  // namespace
}  // namespace fpemu
