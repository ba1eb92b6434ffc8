#include "coordinator/api/dialects/blocks.h"

#include <nlohmann/json.hpp>

namespace sfi {

std::vector<Block> blocks_of(const Delta& delta) {
  std::vector<Block> blocks;
  if (!delta.reasoning.empty()) blocks.push_back({Block::Kind::reasoning, delta.reasoning});
  if (!delta.text.empty()) blocks.push_back({Block::Kind::text, delta.text});
  for (const ToolCall& call : delta.calls)
    blocks.push_back({Block::Kind::call, call.arguments, call.id, call.name});
  // One token may end a call and begin some text.
  std::ranges::stable_partition(blocks, [](const Block& block) {
    return block.kind == Block::Kind::call && block.call_id.empty();
  });
  return blocks;
}

std::string typed_event(std::string_view type, std::string_view data) {
  return fmt::format("event: {}\ndata: {}\n\n", type, data);
}

std::string typed_event(const Json& data) {
  return typed_event(data.at("type").get<std::string>(), dump_json(data));
}

std::string join_objects(std::string_view first, const Json& second) {
  return fmt::format("{},{}", first.substr(0, first.size() - 1), dump_json(second).substr(1));
}

std::string BlockWriter::start_once(const Answer& answer) {
  return std::exchange(has_started_, true) ? "" : start(answer);
}

std::string BlockWriter::add(const Answer& answer, const Block& more) {
  std::string events;
  if (blocks_.empty() || blocks_.back().kind != more.kind || !more.call_id.empty()) {
    if (!blocks_.empty()) events = close_block(answer, false);
    blocks_.push_back({more.kind, "", more.call_id, more.name});
    events += open_block(answer);
  }
  blocks_.back().text += more.text;
  return events + extend_block(answer, more.text);
}

std::string BlockWriter::on_delta(const Answer& answer, int64_t /*index*/, const Delta& delta) {
  std::string events = start_once(answer);
  for (const Block& more : blocks_of(delta)) events += add(answer, more);
  if (delta.finish_reason != nullptr) last_ = delta;
  return events;
}

std::string BlockWriter::keep_alive(const Answer& answer) {
  const std::string events = start_once(answer);
  return events + wait(answer);
}

std::string BlockWriter::on_end(const Answer& answer) {
  std::string events = start_once(answer);
  if (!answer.is_complete()) return events + fail(answer);
  if (!blocks_.empty()) events += close_block(answer, answer.outcome().ending == Ending::length);
  return events + finish(answer, last_);
}

}  // namespace sfi
