// libcudart and libcuda: a function for each of names.txt, which hands its call on.
#include <atomic>
#include <cstdint>

#include "front.h"

namespace fpemu::stand_in {
namespace {

// No covered function takes a float, or more than 14 words. So a function that passes on 14 words
// fits every signature: on x86-64 and Arm64, further words are ignored.
using Word = uintptr_t;
#define FPEMU_WORDS(T) T a, T b, T c, T d, T e, T f, T g, T h, T i, T j, T k, T l, T m, T n
using Call = Word (*)(FPEMU_WORDS(Word));

[[gnu::noinline]] Call Find(std::atomic<Call>& known, const char* name) {
  if (known == nullptr) {
    const auto find =
        reinterpret_cast<decltype(&fpemu_find_call)>(WorkingFunction("fpemu_find_call"));
    known = reinterpret_cast<Call>(find(name));
  }
  return known;
}

[[gnu::noinline]] Word Refuse(const char* name, const void* caller) {
  return reinterpret_cast<decltype(&fpemu_refuse_call)>(WorkingFunction("fpemu_refuse_call"))(
      name, caller);
}

}  // namespace

// The suffixes are those of programs with a default stream for each thread.
#define FPEMU_CALL(name)                                                                       \
  extern "C" [[gnu::visibility("default")]] Word name(FPEMU_WORDS(Word)) {                     \
    static std::atomic<Call> known;                                                            \
    const Call call = Find(known, #name);                                                      \
    return call != nullptr ? call(FPEMU_WORDS()) : Refuse(#name, __builtin_return_address(0)); \
  }                                                                                            \
  extern "C"                                                                                   \
      [[gnu::visibility("default"), gnu::alias(#name)]] Word name##_ptsz(FPEMU_WORDS(Word));   \
  extern "C" [[gnu::visibility("default"), gnu::alias(#name)]] Word name##_ptds(FPEMU_WORDS(Word));

#include "calls.inc"

}  // namespace fpemu::stand_in
