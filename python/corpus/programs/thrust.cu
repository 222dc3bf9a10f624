// Prints a 1 for each of Thrust's algorithms that agrees with the host's.
#include <thrust/device_vector.h>
#include <thrust/host_vector.h>
#include <thrust/scan.h>
#include <thrust/sort.h>
#include <thrust/unique.h>

#include <cstdio>

int main() {
  thrust::host_vector<int> on_host(200000);
  unsigned state = 1;
  for (int& number : on_host) number = (state = state * 1664525 + 1013904223) >> 20;
  thrust::device_vector<int> on_card = on_host;
  const auto agrees = [&](const auto& compute) {
    const int64_t want = compute(on_host);
    return compute(on_card) == want && thrust::host_vector<int>(on_card) == on_host;
  };
  const int sum = agrees([](auto& x) { return thrust::reduce(x.begin(), x.end()); });
  const int sorted = agrees([](auto& x) { return thrust::sort(x.begin(), x.end()), 0; });
  const int distinct = agrees([](auto& x) {
    x.erase(thrust::unique(x.begin(), x.end()), x.end());
    return int64_t(x.size());
  });
  const int scanned = agrees(
      [](auto& x) { return thrust::inclusive_scan(x.begin(), x.end(), x.begin()) - x.begin(); });
  printf("%d %d %d %d\n", sum, sorted, distinct, scanned);
}
