// What the fuzzers share. An input may be refused with an Error. Any other exception, a sanitizer's
// report, a broken promise or a long run is a finding.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

#include "files/containers.h"

namespace fpemu::fuzz {

// Gives `action` the input. Its time is processor time, which a busy machine does not stretch.
int Run(const uint8_t* data, size_t size, const std::function<void(std::string_view)>& action);

// False if `action` throws an Error.
bool Accepts(const std::function<void()>& action);

// A copy on the heap, where AddressSanitizer sees a read past the end. In a mapped file it cannot.
files::Bytes OnHeap(std::string_view contents);

// Reads every byte of every small tensor and the two ends of the others. A small file is also
// inspected, and put through one of the jobs, whose output must be readable.
void Exercise(files::Container container, size_t choice);

// A folder that lasts as long as the process.
const std::filesystem::path& Scratch();

}  // namespace fpemu::fuzz
