// An answer as a list of blocks, for the protocols that do not have choices.
#pragma once

#include "coordinator/api/dialects/dialect.h"

namespace sfi {

struct Block {
  enum class Kind : uint8_t { reasoning, text, call };

  Kind kind;
  std::string text;  // or a call's arguments
  std::string call_id, name;
};

// A call that an earlier delta began has no id.
std::vector<Block> blocks_of(const Delta& delta);

// A server-sent event that is named by its data's `type`.
std::string typed_event(const Json& data);
std::string typed_event(std::string_view type, std::string_view data);

// The text of an object with the members of both. `first` is an object's text, and neither is
// empty.
std::string join_objects(std::string_view first, const Json& second);

// Streams one choice as blocks that open, grow and close in turn.
class BlockWriter : public EventWriter {
 public:
  std::string on_delta(const Answer& answer, int64_t index, const Delta& delta) final;
  std::string keep_alive(const Answer& answer) final;
  std::string on_end(const Answer& answer) final;

 protected:
  // Each returns its events. The middle three are about the last of `blocks()`.
  virtual std::string start(const Answer& answer) = 0;
  virtual std::string open_block(const Answer& answer) = 0;
  virtual std::string extend_block(const Answer& answer, const std::string& more) = 0;
  virtual std::string close_block(const Answer& answer, bool is_cut) = 0;
  virtual std::string wait(const Answer& answer) = 0;
  virtual std::string finish(const Answer& answer, const Delta& last) = 0;
  virtual std::string fail(const Answer& answer) = 0;

  const std::vector<Block>& blocks() const { return blocks_; }
  // Extends the last block, or closes it and opens another.
  std::string add(const Answer& answer, const Block& more);

 private:
  std::string start_once(const Answer& answer);

  std::vector<Block> blocks_;
  Delta last_;
  bool has_started_ = false;
};

}  // namespace sfi
