#pragma once

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <cstddef>
#include <cstdint>

namespace fastsvdd::cpu {

// For memory that is about to be written for the first time. With small pages, the faults cost more than the writing.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t huge = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data), first = (start + huge - 1) / huge * huge;
  if (bytes >= 8 * huge) madvise(reinterpret_cast<void*>(first), (start + bytes - first) / huge * huge, MADV_HUGEPAGE);
#endif
}

}  // namespace fastsvdd::cpu
