// Writes the values of every quantized weight.
#include "checkpoint_writer.h"
#include "fpemu/formats/float_environment.h"

namespace fpemu {

Outcome DequantizeCheckpoint(const Checkpoint& source, const std::filesystem::path& output,
                             DType dtype, const Progress& progress) {
  const FloatEnvironment environment;
  RefuseProblems(source);
  const bool folder = !output.has_filename() || std::filesystem::is_directory(output);
  CheckpointWriter writer(source, output, folder ? OutputKind::kFolder : OutputKind::kFile);
  size_t count = 0;
  std::vector<std::string> undecoded;
  for (const Weight& weight : source.weights) {
    if (HasValues(weight) && (weight.format || weight.convention != nullptr)) {
      writer.AddValues(weight, dtype, folder && IsTransposedInFloats(source, weight));
      ++count;
    } else {
      writer.PassThrough(weight, undecoded);
    }
  }
  if (count == 0) {
    Fail(
        "{} has no quantized weight: no codes X with scales X_scale, nor any convention's names "
        "for them. `fpemu inspect` shows what it holds.",
        source.path.string());
  }
  writer.Write({}, progress);
  Outcome outcome{fmt::format("dequantized {} to {}, copied {}", Counted(count, "weight"),
                              Info(dtype).name,
                              Counted(source.weights.size() - count, "other tensor"))};
  if (!undecoded.empty()) outcome.warnings.push_back(UndecodedMessage(undecoded));
  if (const std::vector<std::string> other = OtherSchemes(source); !other.empty()) {
    outcome.warnings.push_back(
        fmt::format("copied with their scales, since they follow another "
                    "quantization scheme: {}",
                    FirstNames(other)));
  }
  return outcome;
}

}  // namespace fpemu
