// Alphas that are given as plain numbers.
#pragma once

#include <string>
#include <vector>

#include "fpemu/formats/tensor.h"

namespace fpemu {

// One in the metadata, as from a dictionary of torch.save, becomes a tensor unless there is one.
void TakeScalarsFromMetadata(TensorFile& file);

// ReadTensorSources with those, and with arguments such as alpha=0.5, which override the files.
TensorFile ReadWithScalars(const std::vector<std::string>& arguments,
                           std::vector<std::string> strict_keys);

}  // namespace fpemu
