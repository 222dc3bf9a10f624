#include "files/pickle.h"

#include <algorithm>

#include "files/containers.h"
#include "fpemu/formats/limits.h"

namespace fpemu::files {
namespace {

using enum PickleValue::Type;

// The opcodes of protocols 2 to 5, under the names that Python's pickletools gives them.
enum Opcode : uint8_t {
  kOpMark = '(',
  kOpStop = '.',
  kOpNone = 'N',
  kOpBinInt = 'J',
  kOpBinInt1 = 'K',
  kOpBinInt2 = 'M',
  kOpBinFloat = 'G',
  kOpBinUnicode = 'X',
  kOpBinBytes = 'B',
  kOpShortBinBytes = 'C',
  kOpEmptyTuple = ')',
  kOpEmptyList = ']',
  kOpEmptyDict = '}',
  kOpTuple = 't',
  kOpAppend = 'a',
  kOpAppends = 'e',
  kOpSetItem = 's',
  kOpSetItems = 'u',
  kOpGlobal = 'c',
  kOpReduce = 'R',
  kOpBuild = 'b',
  kOpBinPersId = 'Q',
  kOpBinGet = 'h',
  kOpLongBinGet = 'j',
  kOpBinPut = 'q',
  kOpLongBinPut = 'r',
  kOpProto = 0x80,
  kOpNewObj = 0x81,
  kOpTuple1 = 0x85,
  kOpTuple2 = 0x86,
  kOpTuple3 = 0x87,
  kOpNewTrue = 0x88,
  kOpNewFalse = 0x89,
  kOpLong1 = 0x8A,
  kOpShortBinUnicode = 0x8C,
  kOpEmptySet = 0x8F,
  kOpAddItems = 0x90,
  kOpStackGlobal = 0x93,
  kOpMemoize = 0x94,
  kOpFrame = 0x95,
};

[[noreturn]] void FailDamaged() { Fail("its pickle is damaged"); }

class Machine {
 public:
  Machine(std::string_view bytes, std::deque<PickleValue>& values)
      : cursor_(bytes), values_(values) {}

  const PickleValue* Run() {
    for (int64_t steps = 0;; ++steps) {
      if (steps > 4 * kMaxHeaderValues || std::ssize(values_) > kMaxHeaderValues) {
        Fail("its pickle has more than {} values", kMaxHeaderValues);
      }
      const auto opcode = cursor_.Read<uint8_t>();
      if (opcode == kOpStop) return Top();
      Step(opcode);
    }
  }

 private:
  void Step(uint8_t opcode) {
    switch (opcode) {
      case kOpProto:
      case kOpFrame:
        cursor_.Take(opcode == kOpProto ? 1 : 8);
        return;
      case kOpMark:
        return marks_.push_back(stack_.size());
      case kOpNone:
        return Push({});
      case kOpNewTrue:
      case kOpNewFalse:
        return Push({kBool, opcode == kOpNewTrue});
      case kOpBinInt:
        return Push({kInteger, cursor_.Read<int32_t>()});
      case kOpBinInt1:
        return Push({kInteger, cursor_.Read<uint8_t>()});
      case kOpBinInt2:
        return Push({kInteger, cursor_.Read<uint16_t>()});
      case kOpLong1:
        return PushLong(cursor_.Take(cursor_.Read<uint8_t>()));
      case kOpBinFloat:
        return Push({kFloat, static_cast<int64_t>(__builtin_bswap64(cursor_.Read<uint64_t>()))});
      case kOpBinUnicode:
      case kOpBinBytes:
        return Push({kText, 0, cursor_.Take(cursor_.Read<uint32_t>())});
      case kOpShortBinUnicode:
      case kOpShortBinBytes:
        return Push({kText, 0, cursor_.Take(cursor_.Read<uint8_t>())});
      case kOpEmptyTuple:
      case kOpEmptyList:
      case kOpEmptySet:
        return Push({kSequence});
      case kOpEmptyDict:
        return Push({kDictionary});
      case kOpTuple:
        return Gather(kSequence, SinceMark());
      case kOpTuple1:
      case kOpTuple2:
      case kOpTuple3:
        return Gather(kSequence, opcode - kOpTuple1 + 1);
      case kOpAppend:
        return Extend(1);
      case kOpSetItem:
        return Extend(2);
      case kOpAppends:
      case kOpSetItems:
      case kOpAddItems:
        return Extend(SinceMark());
      case kOpGlobal:
        Push({kText, 0, cursor_.Line()});
        Push({kText, 0, cursor_.Line()});
        return Gather(kGlobal, 2);
      case kOpStackGlobal:
        return Gather(kGlobal, 2);
      case kOpReduce:
      case kOpNewObj:
        return Gather(kCall, 2);
      case kOpBuild:  // attributes, such as the versions that a state dict carries
        Pop(1);
        return;
      case kOpBinPersId:
        return Gather(kPersistent, 1);
      case kOpBinPut:
        return Remember(cursor_.Read<uint8_t>());
      case kOpLongBinPut:
        return Remember(cursor_.Read<uint32_t>());
      case kOpMemoize:
        return Remember(memo_.size());
      case kOpBinGet:
        return Recall(cursor_.Read<uint8_t>());
      case kOpLongBinGet:
        return Recall(cursor_.Read<uint32_t>());
      default:
        Fail(
            "its pickle has the opcode 0x{:02X}, which plain tensors do not need. Save a dict of "
            "tensors with torch.save's defaults.",
            opcode);
    }
  }

  void Push(PickleValue value) { stack_.push_back(&values_.emplace_back(std::move(value))); }

  void PushLong(std::string_view bytes) {
    if (bytes.size() > 8) return Push({});  // too large to be a size
    int64_t value = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    std::ranges::copy(bytes, reinterpret_cast<char*>(&value));
    Push({kInteger, value});
  }

  PickleValue* Top() const {
    if (stack_.empty()) FailDamaged();
    return stack_.back();
  }

  std::vector<const PickleValue*> Pop(size_t count) {
    if (count > stack_.size()) FailDamaged();
    std::vector<const PickleValue*> items(stack_.end() - static_cast<ptrdiff_t>(count),
                                          stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  size_t SinceMark() {
    if (marks_.empty() || marks_.back() > stack_.size()) FailDamaged();
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void Gather(PickleValue::Type type, size_t count) { Push({type, 0, {}, Pop(count)}); }

  void Extend(size_t count) {
    const std::vector<const PickleValue*> items = Pop(count);
    Top()->items.insert(Top()->items.end(), items.begin(), items.end());
  }

  // Python numbers what it remembers in order, so an index cannot run ahead of the values.
  void Remember(size_t index) {
    if (index > values_.size()) FailDamaged();
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_[index] = Top();
  }

  void Recall(size_t index) {
    if (index >= memo_.size() || memo_[index] == nullptr) FailDamaged();
    stack_.push_back(memo_[index]);
  }

  Cursor cursor_;
  std::deque<PickleValue>& values_;
  std::vector<PickleValue*> stack_;
  std::vector<size_t> marks_;
  std::vector<PickleValue*> memo_;
};

}  // namespace

Pickle::Pickle(std::string_view bytes) {
  CheckHeaderBytes("pickle", bytes.size());
  root_ = Machine(bytes, values_).Run();
}

}  // namespace fpemu::files
