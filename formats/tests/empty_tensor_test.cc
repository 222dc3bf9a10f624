#include "fpemu/formats/layout.h"
#include "testing.h"

namespace fpemu {
namespace {

// The overflow that this guards against shows under UndefinedBehaviorSanitizer.
TEST_CASE("an empty matrix with huge rows goes into a layout and back") {
  const Shape shape = {0, int64_t{1} << 58};
  const Layout& layout = FindLayout("blocked_128x4");
  const Tensor stored = ToLayout(NewTensor(DType::kF32, shape).tensor, layout);
  CHECK(stored.items() == 0);
  CHECK(FromLayout(stored, layout, shape).shape == shape);
}

TEST_CASE("an empty matrix is refused where its stored rows would be too long") {
  const Shape shape = {0, int64_t{1} << 59};
  CHECK_CONTAINS(testing::ErrorOf([&] { StoredShape(FindLayout("aiter_scale_triton"), shape); }),
                 "no tensor can have");
}

}  // namespace
}  // namespace fpemu
