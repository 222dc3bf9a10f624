// ComfyUI and torchao have no configuration for their layers. They mark each one inside the file.
#pragma once

#include "files/containers.h"
#include "files/json.h"

namespace fpemu::checkpoint {

struct Mark {
  const Convention* convention = nullptr;
  bool decodable = true;
  std::optional<BlockFormat> format;  // none: FP8 with scales in floats
  bool swizzled = false;              // the scales are in blocked_128x4
  std::vector<std::string> tensors;   // that hold the mark
  std::vector<Unknown> unknowns;
};

class Marks {
 public:
  // Fails if the file's list of ComfyUI's layers is damaged.
  explicit Marks(const files::Container& file);

  // Fails if the layer's mark is damaged.
  std::optional<Mark> Of(const std::string& layer) const;

 private:
  const files::Container& file_;
  files::Json comfy_layers_;
};

// Removes the marks, which would be wrong beside other tensors.
void ForgetMarks(Metadata& metadata);

}  // namespace fpemu::checkpoint
