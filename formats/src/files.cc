#include "fpemu/formats/files.h"

#include "fpemu/formats/safetensors.h"
#include "output_file.h"

namespace fpemu {

TensorFile ReadTensors(const std::filesystem::path& path) { return ReadSafetensors(path); }

void WriteTextFile(const std::filesystem::path& path, std::string_view text) {
  OutputFile output(path);
  output.Write(0, text);
  output.Commit();
}

}  // namespace fpemu
