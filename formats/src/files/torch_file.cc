// What torch.save writes: a zip archive of one pickle and one member for each storage.
#include <algorithm>

#include "files/pickle.h"
#include "files/zip.h"
#include "fpemu/formats/limits.h"

namespace fpemu::files {
namespace {

using enum PickleValue::Type;

struct TorchType {
  DType dtype;
  std::string_view name;
  std::string_view storage;  // the newer types have none
};

constexpr TorchType kTorchTypes[] = {
    {DType::kBool, "torch.bool", "torch.BoolStorage"},
    {DType::kU8, "torch.uint8", "torch.ByteStorage"},
    {DType::kI8, "torch.int8", "torch.CharStorage"},
    {DType::kU16, "torch.uint16"},
    {DType::kI16, "torch.int16", "torch.ShortStorage"},
    {DType::kU32, "torch.uint32"},
    {DType::kI32, "torch.int32", "torch.IntStorage"},
    {DType::kU64, "torch.uint64"},
    {DType::kI64, "torch.int64", "torch.LongStorage"},
    {DType::kF4, "torch.float4_e2m1fn_x2"},
    {DType::kE4M3, "torch.float8_e4m3fn"},
    {DType::kE5M2, "torch.float8_e5m2"},
    {DType::kE4M3Fnuz, "torch.float8_e4m3fnuz"},
    {DType::kE5M2Fnuz, "torch.float8_e5m2fnuz"},
    {DType::kE8M0, "torch.float8_e8m0fnu"},
    {DType::kF16, "torch.float16", "torch.HalfStorage"},
    {DType::kBf16, "torch.bfloat16", "torch.BFloat16Storage"},
    {DType::kF32, "torch.float32", "torch.FloatStorage"},
    {DType::kF64, "torch.float64", "torch.DoubleStorage"},
    {DType::kC64, "torch.complex64", "torch.ComplexFloatStorage"},
};

// Objects that hold no tensor, and are passed over.
constexpr std::string_view kHarmless[] = {"torch.Size",     "torch.device",
                                          "_codecs.encode", "__builtin__.set",
                                          "builtins.set",   "torch.torch_version.TorchVersion"};

const PickleValue& Item(const PickleValue& value, size_t index) {
  if (index >= value.items.size()) Fail("its pickle does not describe a tensor");
  return *value.items[index];
}

std::string GlobalName(const PickleValue& value) {
  if (value.type != kGlobal) Fail("its pickle does not describe a tensor");
  return fmt::format("{}.{}", Item(value, 0).text.substr(0, 100),
                     Item(value, 1).text.substr(0, 100));
}

int64_t SizeIn(const PickleValue& value) {
  if (value.type != kInteger || value.integer < 0) Fail("a size or stride is not a whole number");
  return value.integer;
}

Shape SizesIn(const PickleValue& value) {
  CheckRank(value.items.size());
  Shape sizes;
  for (const PickleValue* item : value.items) sizes.push_back(SizeIn(*item));
  return sizes;
}

DType DTypeIn(const PickleValue& value) {
  const std::string name = GlobalName(value);
  for (const TorchType& type : kTorchTypes) {
    if (name == type.name || name == type.storage) return type.dtype;
  }
  Fail("{} is not a supported dtype", name);
}

class Collector {
 public:
  Collector(const MemberReader& read, const std::string& stem, int64_t most_visits)
      : read_(read), stem_(stem), most_visits_(most_visits) {}

  TensorFile Take() { return std::move(file_); }

  // Tensors in containers are named by their keys and positions, joined with dots.
  void Visit(const PickleValue& value, const std::string& name, int depth) {
    if (depth > kMaxNesting) Fail("its contents are nested more than {} deep", kMaxNesting);
    if (++visits_ > most_visits_) {
      Fail("its pickle repeats its containers until they hold more than {} values", most_visits_);
    }
    if (value.type == kSequence) {
      for (size_t i = 0; i < value.items.size(); ++i) {
        VisitItem(*value.items[i], name, std::to_string(i), depth);
      }
    } else if (value.type == kDictionary) {
      VisitPairs(value, 0, name, depth);
    } else if (value.type == kCall) {
      VisitCall(value, name, depth);
    }
  }

 private:
  void VisitItem(const PickleValue& item, const std::string& name, const std::string& key,
                 int depth) {
    if (item.items.empty()) return Visit(item, name, depth + 1);  // it holds nothing to name
    const std::string joined = name.empty() ? key : fmt::format("{}.{}", name, key);
    CheckName(joined);
    Visit(item, joined, depth + 1);
  }

  static std::optional<std::string> TextOf(const PickleValue& value) {
    if (value.type == kText && std::ssize(value.text) <= kMaxNameBytes)
      return std::string(value.text);
    if (value.type == kInteger) return std::to_string(value.integer);
    if (value.type == kBool) return value.integer != 0 ? "true" : "false";
    if (value.type == kFloat) return fmt::format("{}", std::bit_cast<double>(value.integer));
    return std::nullopt;
  }

  void VisitPairs(const PickleValue& value, size_t first, const std::string& name, int depth) {
    for (size_t i = first; i + 1 < value.items.size(); i += 2) {
      if (!value.items[i + 1]->items.empty()) CheckName(value.items[i]->text);
      const std::string key = TextOf(*value.items[i]).value_or(std::to_string((i - first) / 2));
      if (depth == 0 && std::ssize(file_.metadata) < kMaxTensors) {
        if (const auto text = TextOf(*value.items[i + 1])) file_.metadata[key] = *text;
      }
      VisitItem(*value.items[i + 1], name, key, depth);
    }
  }

  void VisitCall(const PickleValue& call, const std::string& name, int depth) {
    const std::string function = GlobalName(Item(call, 0));
    const PickleValue& arguments = Item(call, 1);
    if (function == "collections.OrderedDict" || function == "collections.defaultdict") {
      VisitPairs(call, 2, name, depth);
    } else if (function.starts_with("torch._utils._rebuild_parameter")) {
      Visit(Item(arguments, 0), name, depth + 1);
    } else if (function == "torch._tensor._rebuild_from_type_v2" &&
               GlobalName(Item(arguments, 1)) == "torch.Tensor") {
      Visit({kCall, 0, {}, {&Item(arguments, 0), &Item(arguments, 2)}}, name, depth + 1);
    } else if (function == "torch._utils._rebuild_tensor_v2" ||
               function == "torch._utils._rebuild_tensor_v3") {
      const std::string& own = name.empty() ? stem_ : name;
      AddTensor(file_, own, About(fmt::format("tensor \"{}\"", own), [&] {
                  return Rebuild(arguments, function.ends_with("v3"));
                }));
    } else if (std::ranges::find(kHarmless, function) == std::end(kHarmless)) {
      Fail(
          "it holds an object made by {}{}, and fpemu runs no code from a file. Save plain "
          "tensors, in dicts, lists or tuples.",
          function, name.empty() ? "" : fmt::format(" at \"{}\"", name));
    }
  }

  // The arguments are storage, offset, shape, strides, two for autograd, the dtype where the
  // storage has none, and flags.
  Tensor Rebuild(const PickleValue& arguments, bool names_dtype) {
    const PickleValue& storage = Item(Item(arguments, 0), 0);
    const DType dtype = DTypeIn(names_dtype ? Item(arguments, 6) : Item(storage, 1));
    const size_t flags = names_dtype ? 7 : 6;
    if (arguments.items.size() > flags && !Item(arguments, flags).items.empty()) {
      Fail("it is a lazily negated or conjugated view. Save tensor.clone() instead.");
    }
    const std::string key(Item(storage, 2).text.substr(0, 200));
    const std::optional<Bytes> bytes = read_("data/" + key, UINT64_MAX);
    if (!bytes) Fail("its storage is missing from the archive");
    if (storages_.insert(key).second) repeated_bytes_ -= bytes->size();
    Tensor tensor{dtype, SizesIn(Item(arguments, 2)), SizesIn(Item(arguments, 3)),
                  bytes->span.data(), bytes->owner};
    if (tensor.shape.size() != tensor.strides.size()) Fail("its strides do not fit its shape");
    if (tensor.items() == 0) return ViewOf(*bytes, 0, dtype, tensor.shape);
    const int64_t offset = SizeIn(Item(arguments, 1));
    int64_t room = bytes->size() / tensor.item_bytes() - 1 - offset;
    for (int i = 0; i < tensor.rank() && room >= 0; ++i) {
      const int64_t steps = tensor.shape[i] - 1;
      if (steps == 0) tensor.strides[i] = 1;
      room = steps > 0 && tensor.strides[i] > room / steps ? -1 : room - steps * tensor.strides[i];
    }
    if (room < 0) Fail("it reaches past the end of its storage");
    repeated_bytes_ += tensor.byte_count();
    if (repeated_bytes_ > kMaxUnpackedBytes) {
      Fail("with it, the file's views expand to more than {} GiB beyond their storages, the limit",
           kMaxUnpackedBytes >> 30);
    }
    tensor.data += offset * tensor.item_bytes();
    return tensor;
  }

  const MemberReader& read_;
  const std::string& stem_;
  int64_t most_visits_;
  TensorFile file_;
  int64_t visits_ = 0;
  std::set<std::string> storages_;
  int64_t repeated_bytes_ = 0;
};

// Pieces of a pickle of protocol 2.
std::string Pickled(std::string_view text) {
  std::string piece = "X";
  AppendBytes(piece, static_cast<uint32_t>(text.size()));
  return piece.append(text);
}

std::string Pickled(int64_t number) {
  std::string piece = "\x8A\x08";
  AppendBytes(piece, number);
  return piece;
}

std::string Pickled(const Shape& sizes) {
  std::string piece = "(";
  for (const int64_t size : sizes) piece += Pickled(size);
  return piece + "t";
}

std::string PickledGlobal(std::string_view name) {
  const size_t dot = name.rfind('.');
  return fmt::format("c{}\n{}\n", name.substr(0, dot), name.substr(dot + 1));
}

std::string PickledTensor(const TensorHeading& tensor, const std::string& key) {
  const std::string storage = fmt::format(
      "({}{}{}{}{}tQ", Pickled("storage"), PickledGlobal("torch.storage.UntypedStorage"),
      Pickled(key), Pickled("cpu"), Pickled(tensor.byte_count()));
  return fmt::format(
      "{}({}{}{}{}\x89{})R{}tR", PickledGlobal("torch._utils._rebuild_tensor_v3"), storage,
      Pickled(int64_t{0}), Pickled(tensor.shape), Pickled(RowMajorStrides(tensor.shape)),
      PickledGlobal("collections.OrderedDict"),
      PickledGlobal(std::ranges::find(kTorchTypes, tensor.dtype, &TorchType::dtype)->name));
}

}  // namespace

TensorFile ParseTorch(const MemberReader& read, const std::string& stem) {
  if (const auto order = read("byteorder", 16); order && order->text() != "little") {
    Fail("it was saved on a big-endian machine, which is not supported");
  }
  const Bytes bytes = read("data.pkl", kMaxHeaderBytes + 1).value();
  Collector collector(read, stem,
                      std::min(kMaxHeaderValues, kMaxValuesPerPickleByte * bytes.size()));
  collector.Visit(Pickle(bytes.text()).root(), "", 0);
  return collector.Take();
}

FilePlan PlanTorch(const std::vector<TensorHeading>& tensors, const Metadata& metadata) {
  std::vector<ZipMember> members = {
      {"archive/data.pkl"}, {"archive/byteorder", "little"}, {"archive/version", "3\n"}};
  std::string pickle = "\x80\x02}(";
  for (const auto& [key, value] : metadata) pickle += Pickled(key) + Pickled(value);
  for (size_t i = 0; i < tensors.size(); ++i) {
    pickle += Pickled(tensors[i].name) + PickledTensor(tensors[i], std::to_string(i));
    members.push_back({fmt::format("archive/data/{}", i), "", tensors[i]});
  }
  members[0].text = pickle + "u.";
  CheckHeaderBytes("pickle", members[0].text.size());
  return PlanZip(std::move(members));
}

}  // namespace fpemu::files
