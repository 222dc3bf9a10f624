// The metadata in which fpemu's own files record what their tensors' dtypes and shapes do not say.
#pragma once

#include <string>

#include "fpemu/formats/checkpoint.h"

namespace fpemu::checkpoint {

// Each key is followed by the name of a tensor.
inline const std::string kRecipeKey = "fpemu.recipe.";
inline const std::string kLayoutKey = "fpemu.layout.";
inline const std::string kShapeKey = "fpemu.shape.";  // before the layout

// A tensor of the file, with the layout that is recorded for it.
StoredTensor FindStored(const TensorFile& file, const std::string& name);
// Row-major, in the shape `stored.shape`.
Tensor Linear(const StoredTensor& stored);
// `layout` may be null.
void RecordLayout(Metadata& metadata, const std::string& name, const Layout* layout,
                  const Shape& shape);
// Removes what is recorded about the parts of a weight.
void Forget(Metadata& metadata, const Weight& weight);

}  // namespace fpemu::checkpoint
