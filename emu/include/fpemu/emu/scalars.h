// Alphas that are given as plain numbers.
#pragma once

#include <string>
#include <vector>

#include "fpemu/formats/tensor.h"

namespace fpemu {

// Turns each alpha in the file's metadata, as from a dictionary of torch.save, into a tensor,
// unless the file already has a tensor of that name.
void TakeScalarsFromMetadata(TensorFile& file);

// ReadTensorSources, plus the alphas in the metadata and in arguments such as alpha=0.5. Such an
// argument overrides the files.
TensorFile ReadWithScalars(const std::vector<std::string>& arguments,
                           std::vector<std::string> strict_keys);

}  // namespace fpemu
