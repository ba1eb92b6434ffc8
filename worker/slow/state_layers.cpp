#include "worker/slow/state_layers.h"

namespace sfi {

void StateLayers::prepare(const StepLayout& layout) {
  if (!config_.has_state()) return;
  routes_ = StateRoutes(layout, parts_.forward, parts_.communicator.rank());
  buffer_.resize(routes_.buffer_size);
  mixed_.resize(std::ssize(layout.input.positions) * routes_.output_size);
  inputs_in_.assign(routes_.inputs_in);
  outputs_out_.assign(routes_.outputs_out);
  std::vector<WindowAttention::Run> runs;
  num_whole_rows_ = 0;
  for (const StateRoutes::Task& task : routes_.whole) {
    const Span& span = *task.span->span;
    runs.push_back({task.span->sequence, span.first_position, span.num_rows});
    num_whole_rows_ += span.num_rows;
  }
  config_.window > 0 ? windows_.prepare(runs) : prepare_delta();
}

void StateLayers::prepare_delta() {
  const auto size = static_cast<int32_t>(routes_.input_size);
  std::vector<DeltaRuns::Run> runs;
  std::vector<BlockMove> kept;
  num_kept_rows_ = 0;
  for (int32_t first_row = 0; const StateRoutes::Task& task : routes_.whole) {
    const Span& span = *task.span->span;
    const std::span<const int64_t> state = task.span->sequence->delta_page_offsets;
    runs.push_back(
        {{first_row, span.num_rows}, state, span.num_drafts > 0 ? state.first(0) : state});
    first_row += span.num_rows;
    if (span.num_drafts == 0) continue;
    kept.push_back({task.inputs, num_kept_rows_ * size, size, span.num_rows, size, size});
    num_kept_rows_ += span.num_rows;
  }
  delta_.prepare(runs);
  keeping_.assign(kept);
  kept_.resize(num_delta_layers_ * num_kept_rows_ * size);

  std::vector<DeltaRun> part_runs;
  std::vector<int64_t> part_states;
  for (const StateRoutes::Task& task : routes_.parts) {
    const auto index = static_cast<int32_t>(part_states.size());
    part_runs.push_back({.num_rows = task.span->span->num_rows, .from = index, .to = index});
    part_states.push_back(task.state);
  }
  part_runs_.assign(part_runs);
  part_states_.assign(part_states);
  std::vector<BlockMove> moves = routes_.states_in;
  states_in_.assign(moves);
  for (BlockMove& move : moves) std::swap(move.from, move.to);
  states_out_.assign(moves);
}

void StateLayers::exchange(std::span<const StateRoutes::Message> sent,
                           std::span<const StateRoutes::Message> received,
                           Range StateRoutes::Message::* part) {
  if (sent.empty() && received.empty()) return;
  const auto transfers = [&](std::span<const StateRoutes::Message> messages) {
    std::vector<Transfer> all;
    for (const StateRoutes::Message& message : messages) {
      const auto& [first, count] = message.*part;
      all.push_back({message.peer, buffer_.span().subspan(first, count).as<std::byte>()});
    }
    return all;
  };
  parts_.timeline.run(Phase::ring,
                      [&] { parts_.communicator.exchange(transfers(sent), transfers(received)); });
}

Rows StateLayers::kept_rows(int layer) const {
  const Rows all{kept_.span(), num_delta_layers_ * num_kept_rows_, routes_.input_size};
  return all.slice(config_.place_of(layer) * num_kept_rows_, num_kept_rows_);
}

void StateLayers::mix_whole(int layer) {
  if (routes_.whole.empty()) return;
  const StateRoutes::Task& first = routes_.whole.front();
  const Rows inputs = rows_at(first.inputs, num_whole_rows_, routes_.input_size);
  const Rows outputs = rows_at(first.outputs, num_whole_rows_, routes_.output_size);
  if (config_.window > 0) {
    windows_.attend(layer, inputs, outputs.data);
    return;
  }
  keeping_.run(buffer_.span(), kept_rows(layer).data);
  delta_.mix(layer, inputs, outputs.data);
}

void StateLayers::mix_parts(int layer) {
  for (int64_t index = 0; const StateRoutes::Task& task : routes_.parts) {
    const DeltaShape shape = config_.delta.part(task.key_heads);
    const int64_t num_rows = task.span->span->num_rows;
    device_.run_delta({shape,
                       parts_.forward.delta_weights(layer),
                       rows_at(task.inputs, num_rows, shape.input_size()),
                       rows_at(task.outputs, num_rows, shape.output_size()),
                       part_runs_.span().subspan(index++, 1),
                       {buffer_.span(), part_states_.span(), shape.state_size()}});
  }
}

DeviceSpan<float> StateLayers::mix(int layer) {
  const int place = config_.place_of(layer);
  inputs_in_.run(parts_.forward.project(layer).data, buffer_.span());
  states_in_.run(pool_.floats(), buffer_.span(), place, num_delta_layers_);
  exchange(routes_.asked, routes_.answered, &StateRoutes::Message::before);
  parts_.timeline.run(Phase::attention, [&] {
    mix_whole(layer);
    mix_parts(layer);
  });
  exchange(routes_.answered, routes_.asked, &StateRoutes::Message::after);
  states_out_.run(buffer_.span(), pool_.floats(), place, num_delta_layers_);
  outputs_out_.run(buffer_.span(), mixed_.span());
  return mixed_.span();
}

// Nobody needs the outputs, which go where the step's own did.
void StateLayers::keep_accepted() {
  if (num_kept_rows_ == 0) return;
  std::vector<DeltaRuns::Run> runs;
  for (int32_t first_row = 0; const StateRoutes::Task& task : routes_.whole) {
    const Span& span = *task.span->span;
    if (span.num_drafts == 0) continue;
    const Sequence& sequence = *task.span->sequence;
    runs.push_back({{first_row, sequence.decoder.value().next_position() - span.first_position},
                    sequence.delta_page_offsets,
                    sequence.delta_page_offsets});
    first_row += span.num_rows;
  }
  delta_.prepare(runs);
  const Rows outputs = rows_at(routes_.whole.front().outputs, num_kept_rows_, routes_.output_size);
  for (int layer = 0; layer < config_.num_layers(); ++layer) {
    if (config_.layers[layer].mixer == Mixer::delta)
      delta_.mix(layer, kept_rows(layer), outputs.data);
  }
}

}  // namespace sfi
