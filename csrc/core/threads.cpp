#include "core/threads.h"

#include <algorithm>
#include <thread>
#include <vector>

namespace fastsvdd {
namespace {

// Each is null if the runtime lacks it. A team starts by LLVM's and Intel's interface, or else by GCC's.
int (*omp_get_max_threads)(), (*omp_get_thread_num)(), (*omp_get_num_threads)();
void (*omp_set_num_threads)(int);
void (*gomp_parallel)(void (*run)(Member*), Member*, unsigned threads, unsigned flags);
int (*kmpc_global_thread_num)(const void* location);
void (*kmpc_push_num_threads)(const void* location, int caller, int threads);
void (*kmpc_fork_call)(const void* location, int arguments, void (*run)(int*, int*, Member*), ...);

// LLVM's ident_t: the place in the source that starts a team, here none.
const struct {
  int reserved = 0, flags = 2, unused[2] = {};
  const char* source = ";unknown;unknown;0;0;;";
} kLocation{};

void run_member(Member* member) { (*member)(omp_get_thread_num(), omp_get_num_threads()); }

}  // namespace

void use_openmp(const std::function<std::uintptr_t(const char*)>& address_of) {
  const auto find = [&]<typename F>(F& function, const char* name) {
    function = reinterpret_cast<F>(address_of(name));
  };
  find(omp_get_max_threads, "omp_get_max_threads");
  find(omp_get_thread_num, "omp_get_thread_num");
  find(omp_get_num_threads, "omp_get_num_threads");
  find(omp_set_num_threads, "omp_set_num_threads");
  find(gomp_parallel, "GOMP_parallel");
  find(kmpc_global_thread_num, "__kmpc_global_thread_num");
  find(kmpc_push_num_threads, "__kmpc_push_num_threads");
  find(kmpc_fork_call, "__kmpc_fork_call");
}

int own_threads() {
  return omp_get_max_threads ? omp_get_max_threads() : std::max<int>(1, std::thread::hardware_concurrency());
}

void set_own_threads(int threads) {
  if (omp_set_num_threads) omp_set_num_threads(threads);
}

void run_team(int threads, Member member) {
  if (kmpc_fork_call) {
    kmpc_push_num_threads(&kLocation, kmpc_global_thread_num(&kLocation), threads);
    kmpc_fork_call(&kLocation, 1, [](int*, int*, Member* shared) { run_member(shared); }, &member);
  } else if (gomp_parallel) {
    gomp_parallel(run_member, &member, threads, 0);
  } else {
    std::vector<std::thread> others;
    for (int index = 1; index < threads; ++index) others.emplace_back(std::cref(member), index, threads);
    member(0, threads);
    for (std::thread& other : others) other.join();
  }
}

}  // namespace fastsvdd
