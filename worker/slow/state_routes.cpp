#include "worker/slow/state_routes.h"

#include "kvstore/page_pool.h"

namespace sfi {

class StateRoutes::Builder {
 public:
  Builder(StateRoutes& routes, const ModelConfig& config, int rank, int num_ranks)
      : routes_(routes), config_(config), rank_(rank), num_ranks_(num_ranks) {}

  void build(std::span<const SpanLayout> spans) {
    int64_t num_rows = 0;
    for (const SpanLayout& span : spans) {
      if (count_parts(span) == 1 && home_of(span) == rank_) num_rows += span.span->num_rows;
    }
    int64_t inputs = take(num_rows * routes_.input_size);
    int64_t outputs = take(num_rows * routes_.output_size);
    for (const SpanLayout& span : spans) {
      if (count_parts(span) > 1) {
        for (int part = 0; part < count_parts(span); ++part) add_part(span, part);
        continue;
      }
      const Task task{&span, {0, num_units_}, inputs, outputs};
      route_rows(task, home_of(span));
      if (home_of(span) != rank_) continue;
      routes_.whole.push_back(task);
      inputs += span.span->num_rows * routes_.input_size;
      outputs += span.span->num_rows * routes_.output_size;
    }
    for (int layer = 0; layer < config_.num_layers(Mixer::delta); ++layer) {
      for (const Task& task : lent_) add_state_moves(task, layer);
    }
  }

 private:
  static int home_of(const SpanLayout& span) { return span.sequence->decoding_rank(); }

  int64_t take(int64_t size) {
    return std::exchange(routes_.buffer_size, routes_.buffer_size + round_up(size, 64));
  }

  // For fewer rows, moving the state would cost more than the mixing.
  int count_parts(const SpanLayout& span) const {
    constexpr int kLeastRowsEach = 32;
    if (span.span->num_drafts > 0) return 1;
    return std::clamp(span.span->num_rows / kLeastRowsEach, 1, std::min(num_ranks_, num_units_));
  }

  void add_part(const SpanLayout& span, int part) {
    const int worker = (home_of(span) + part) % num_ranks_;
    const int64_t first = part * num_units_ / count_parts(span);
    Task task{&span, {first, (part + 1) * num_units_ / count_parts(span) - first}};
    const DeltaShape shape = config_.delta.part(task.key_heads);
    const int64_t state_size = int64_t{shape.num_value_heads()} * shape.state_size();
    if (rank_ == worker || rank_ == home_of(span)) task.state = take(state_size);
    if (rank_ == worker) {
      task.inputs = take(int64_t{span.span->num_rows} * shape.input_size());
      task.outputs = take(int64_t{span.span->num_rows} * shape.output_size());
      routes_.parts.push_back(task);
    }
    if (rank_ == home_of(span)) lent_.push_back(task);
    route_rows(task, worker);
    add_message(home_of(span), worker, {task.state, state_size}, {task.state, state_size});
  }

  void add_message(int asker, int worker, const Range& before, const Range& after) {
    if (asker == worker) return;
    if (rank_ == asker) routes_.asked.push_back({worker, before, after});
    if (rank_ == worker) routes_.answered.push_back({asker, before, after});
  }

  void route_rows(const Task& task, int worker) {
    const Range& units = task.key_heads;
    const auto row_size = static_cast<int32_t>(routes_.input_size / num_units_ * units.count);
    const Range columns = units.times(routes_.output_size / num_units_);
    for (const RowRun& run : task.span->runs) {
      if (rank_ != run.owner && rank_ != worker) continue;
      const auto place = [&](int64_t of_task, int64_t size) {
        const int64_t count = run.num_rows * size;
        return Range{rank_ == worker ? of_task + run.first_in_span * size : take(count), count};
      };
      const Range inputs = place(task.inputs, row_size);
      const Range outputs = place(task.outputs, columns.count);
      add_message(run.owner, worker, inputs, outputs);
      if (rank_ != run.owner) continue;
      for (int64_t before = 0; const int64_t width : widths_) {
        routes_.inputs_in.push_back(
            {run.first_own_row * routes_.input_size + before * num_units_ + units.first * width,
             inputs.first + before * units.count, static_cast<int32_t>(units.count * width),
             run.num_rows, static_cast<int32_t>(routes_.input_size), row_size});
        before += width;
      }
      const auto width = static_cast<int32_t>(columns.count);
      routes_.outputs_out.push_back(
          {outputs.first, run.first_own_row * routes_.output_size + columns.first, width,
           run.num_rows, width, static_cast<int32_t>(routes_.output_size)});
    }
  }

  void add_state_moves(const Task& task, int layer) {
    const DeltaShape& shape = config_.delta;
    const Range heads = task.key_heads.times(shape.values_per_key);
    for (int64_t i = 0; i < heads.count; ++i) {
      const int64_t piece = int64_t{layer} * shape.num_value_heads() + heads.first + i;
      const int64_t page = task.span->sequence->delta_page_offsets[piece / state_.pieces_per_page];
      routes_.states_in.push_back(
          {PagePool::in_floats(page) + piece % state_.pieces_per_page * shape.state_size(),
           task.state + i * shape.state_size(), shape.state_size()});
    }
  }

  StateRoutes& routes_;
  const ModelConfig& config_;
  const int rank_, num_ranks_;
  const StateLayout state_{config_};
  // What can be divided between ranks. A windowed layer is one such unit, made by one matrix.
  const int num_units_ = std::max(config_.delta.num_key_heads, 1);
  const std::vector<int64_t> widths_ = config_.window > 0 ? std::vector{routes_.input_size}
                                                          : config_.delta.matrix_widths();
  std::vector<Task> lent_;  // the parts of the spans whose state is here
};

StateRoutes::StateRoutes(const StepLayout& layout, const Forward& forward, int rank) {
  const ModelConfig& config = forward.config();
  int layer = 0;
  while (config.layers.at(layer).mixer == Mixer::full) ++layer;
  input_size = config.projected_size(layer);
  output_size = forward.mixed_size(config.layers[layer].mixer);
  Builder(*this, config, rank, static_cast<int>(layout.rows.starts.size())).build(layout.spans);
}

}  // namespace sfi
