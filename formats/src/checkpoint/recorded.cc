#include "checkpoint/recorded.h"

#include <fmt/format.h>

#include "files/mapped_file.h"
#include "fpemu/formats/files.h"

namespace fpemu::checkpoint {

StoredTensor FindStored(const TensorFile& file, const std::string& name) {
  const Tensor& tensor = file.tensors.at(name);
  const auto layout = file.metadata.find(kLayoutKey + name);
  const auto shape = file.metadata.find(kShapeKey + name);
  if (layout == file.metadata.end() || shape == file.metadata.end()) {
    return {name, tensor, nullptr, tensor.shape};
  }
  return files::About("the metadata " + layout->first, [&] {
    StoredTensor stored{name, tensor, &FindLayout(layout->second), ParseShape(shape->second)};
    if (ItemCount(StoredShape(*stored.layout, stored.shape)) != tensor.items()) {
      Fail("{} in {} does not fit {}", shape->second, layout->second, Describe(tensor));
    }
    return stored;
  });
}

Tensor Linear(const StoredTensor& stored) {
  if (stored.layout == nullptr) return stored.tensor;
  return FromLayout(stored.tensor, *stored.layout, stored.shape);
}

void RecordLayout(Metadata& metadata, const std::string& name, const Layout* layout,
                  const Shape& shape) {
  metadata.erase(kLayoutKey + name);
  metadata.erase(kShapeKey + name);
  if (layout == nullptr || layout->name == "linear") return;
  metadata[kLayoutKey + name] = layout->name;
  metadata[kShapeKey + name] = fmt::format("{}", fmt::join(shape, "x"));
}

void Forget(Metadata& metadata, const Weight& weight) {
  for (const std::string& name : weight.stored_names) {
    for (const std::string& key : {kRecipeKey, kLayoutKey, kShapeKey}) metadata.erase(key + name);
  }
}

}  // namespace fpemu::checkpoint
