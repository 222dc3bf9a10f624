#include "checkpoint/write/folder_contents.h"

#include <algorithm>

#include "checkpoint/config/model_config.h"
#include "files/containers.h"

namespace fpemu::checkpoint {
namespace {

namespace fs = std::filesystem;

class FolderLister {
 public:
  FolderLister(const Checkpoint& model, const fs::path& output)
      : root_(model.config.folder), output_(output) {
    for (const fs::path& file : model.files) read_.insert(NameInFolder(model, file));
    if (!model.container->index.empty()) read_.insert(NameInFolder(model, model.container->index));
    // An index that was passed over for a whole file beside it would describe no output.
    for (const std::string& name : std::set(read_)) read_.insert(name + ".index.json");
  }

  FolderContents List() {
    Visit("");
    return std::move(contents_);
  }

 private:
  void Visit(const fs::path& folder) {
    const fs::path real = fs::canonical(root_ / folder);
    if (!above_.insert(real).second)
      Fail("{} is a link to a folder around it. Remove the link.", (root_ / folder).string());
    std::set<fs::path> names;
    for (const auto& entry : fs::directory_iterator(root_ / folder))
      names.insert(folder / entry.path().filename());
    for (const fs::path& name : names) {
      const fs::path path = root_ / name;
      std::error_code error;
      if (read_.contains(name) || DescribesQuantization(name)) continue;
      if (fs::equivalent(path, output_, error)) continue;
      if (name == ".git" || name == ".cache/huggingface") {
        contents_.records.push_back(name);
      } else if (fs::is_directory(path, error)) {
        contents_.folders.push_back(name);
        Visit(name);
      } else if (fs::is_regular_file(path, error)) {
        contents_.files.push_back(name);
      } else {
        Fail("{} cannot be copied: it is {}. Remove it, or finish the download.", path.string(),
             fs::exists(path, error) ? "not a file" : "a link to nothing");
      }
    }
    above_.erase(real);
  }

  const fs::path& root_;
  const fs::path& output_;
  std::set<std::string> read_;
  std::set<fs::path> above_;
  FolderContents contents_;
};

}  // namespace

FolderContents ListOtherContents(const Checkpoint& model, const fs::path& output) {
  return model.is_model() ? FolderLister(model, output).List() : FolderContents();
}

std::string NameInFolder(const Checkpoint& model, const fs::path& file) {
  return fs::absolute(file).lexically_normal().lexically_relative(
      fs::absolute(model.config.folder).lexically_normal());
}

}  // namespace fpemu::checkpoint
