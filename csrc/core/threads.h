// Teams of threads. They come from the OpenMP runtime that torch ships, because a second pool would fight torch's for
// the cores, and on a Mac a second runtime crashes. So the module links to none, and is given torch's at import.
#pragma once

#include <cstdint>
#include <functional>

namespace fastsvdd {

// Takes the addresses of the runtime's functions. Without this call, each team is started and joined anew.
void use_openmp(const std::function<std::uintptr_t(const char* name)>& address_of);

// The size of a team that starts from this thread. Setting it also holds for torch's operators in this thread.
int own_threads();
void set_own_threads(int threads);

// Calls member(index, count) on at most `threads` threads at once. The calling thread has index 0.
using Member = std::function<void(int index, int count)>;
void run_team(int threads, Member member);

}  // namespace fastsvdd
