#include "cpu/series.h"

#include "cpu/parallel.h"
#include "cpu/series_windows.h"

namespace fastsvdd::cpu {
namespace {

constexpr int64_t kWindowsAtOnce = 384, kMostCoordinates = 32;
constexpr int64_t kValuesPerThread = 1 << 13;  // About a millisecond of work.

// Some consecutive windows of one view.
struct Task {
  size_t view;
  int64_t first_end, count;
  float* values;
};

void run(const SeriesViews& model, const Windows& windows, Task task) {
  const series::View& view = model.views[task.view];
  const int64_t width = view.coordinates();
  float coordinates[kWindowsAtOnce * kMostCoordinates];
  for (int64_t at = 0; at < task.count; ++at) {
    windows.describe(view, task.first_end + at * view.stride, coordinates + at * width);
  }
  if (view.kind == series::View::kSum) {
    std::copy_n(coordinates, task.count, task.values);
    return;
  }
  double distances[kWindowsAtOnce];
  int64_t nearest[kWindowsAtOnce];
  model.centers[task.view]->search(Matrix<const float>{coordinates, task.count, width}, {}, {distances, nearest}, {});
  for (int64_t at = 0; at < task.count; ++at) task.values[at] = std::sqrt(distances[at]);
}

}  // namespace

template <Isa isa>
void Series<isa>::describe(Matrix<const double> steps, std::span<const Bridging> bridging, const series::View& view,
                           std::span<const int64_t> ends, float* coordinates) {
  const Windows windows(steps, bridging, {&view, 1});
  for (const int64_t end : ends)
    windows.describe(view, end, std::exchange(coordinates, coordinates + view.coordinates()));
}

template <Isa isa>
void Series<isa>::measure(const SeriesViews& model, Matrix<const double> steps, series::Steps fresh, float* values,
                          Context context) {
  const Windows windows(steps, model.bridging, model.views);
  std::vector<Task> tasks;
  int64_t total = 0;
  for (size_t view = 0; view < model.views.size(); ++view) {
    const int64_t stride = model.views[view].stride, count = fresh.due(stride);
    const int64_t first_end = steps.rows - fresh.count + fresh.first_due(stride);
    for (int64_t at = 0; at < count; at += kWindowsAtOnce) {
      tasks.push_back({view, first_end + at * stride, std::min(kWindowsAtOnce, count - at), values + total + at});
    }
    total += count;
  }
  parallel_tiles(std::ssize(tasks), 1, threads_for(total, kValuesPerThread, context),
                 [&](Range part, int) { run(model, windows, tasks[part.begin]); });
}

template struct Series<kIsa>;

}  // namespace fastsvdd::cpu
