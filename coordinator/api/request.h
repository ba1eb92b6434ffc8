// A request for text, in whichever dialect it came.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "coordinator/api/served_model.h"
#include "coordinator/engine/sequence_state.h"
#include "text/jinja/value.h"
#include "text/output_format.h"

namespace sfi {

class Dialect;

// How the client wants its answer.
struct ReplyOptions {
  const Dialect* dialect = nullptr;
  std::string id;          // of the answer, or empty for a new one
  int64_t created_at = 0;  // with `id`
  std::string model;
  std::vector<std::string> stops;
  std::vector<Token> stop_tokens;
  bool stream = false;
  bool is_stored = false;  // so the whole reply is needed, even of a stream
  bool include_usage = false;
  bool trace = false;
  int32_t support_bins = 0;
  bool echo = false;
  int64_t num_unechoed = 0;  // tokens that the tokenizer put before each prompt
  OutputFormat output;
  std::string repeated;  // a JSON object of the request's fields that the dialect's reply repeats
};

enum class CacheRetention : uint8_t { usual, in_memory, one_day };

struct Request {
  std::vector<std::vector<Token>> prompts;
  int64_t n = 1;  // choices for each prompt
  SequenceSettings settings;
  std::map<Token, float> biases;
  std::string cache_salt;
  CacheRetention retention = CacheRetention::usual;
  Party party;
  ReplyOptions reply;
  std::shared_ptr<const SharedGrammar> grammar;  // for `reply.output`; Grammars attaches it

  int64_t num_choices() const { return n * std::ssize(prompts); }
  int64_t prompt_tokens() const;
  int64_t longest_prompt() const;
};

// A body with its keys in order, which only templates and schemas need. It is parsed at first use.
class OrderedBody {
 public:
  OrderedBody() = default;
  template <std::invocable Parse>
  OrderedBody(Parse parse) : parse_(std::move(parse)) {}  // NOLINT(*-explicit-*)

  const jinja::Value& get() const {
    if (!parsed_) parsed_ = parse_();
    return *parsed_;
  }

 private:
  std::function<jinja::Value()> parse_;
  mutable std::optional<jinja::Value> parsed_;
};

struct RequestBody {
  JsonField fields;
  OrderedBody in_order;
  // The conversation that a `previous_response_id` stands for.
  std::optional<JsonField> earlier_items;
};

Request read_request(const Dialect& dialect, const RequestBody& body, const ServedModel& model);
// The body of a job or of a batch's line. `text` must outlive it.
OrderedBody body_of_line(std::string_view text);
// Reads a line of an OpenAI batch, {"url", "body"}, parsed from `text`. Streaming is turned off.
Request read_batch_line(const JsonField& line, std::string_view text, const ServedModel& model);
// The dialect whose path `url` names.
const Dialect& read_dialect(const JsonField& url);

// The functions below are for dialects. This one reads, by OpenAI's names, the fields that do not
// depend on the prompt.
Request read_settings(const JsonField& body, const ServedModel& model,
                      int64_t default_max_tokens = INT32_MAX);
// Refuses fields that would change the answer and are not supported. `own` adds the dialect's to a
// shared list, and maps each to its one harmless value, or to null if it has none.
void refuse_unsupported(const JsonField& body, const Json& own);
// Reads one stop string, or a list of them.
std::vector<std::string> read_stops(const JsonField& field, const ServedModel& model);
// Reads `logprobs` and `top_logprobs` as a chat gives them.
void read_logprobs(const JsonField& body, Sampling& sampling);
// Reads `model`, which is absent, NAME or NAME:MODE, and returns the mode if it names one.
std::optional<Mode> read_model_field(const JsonField& body, const ServedModel& model);
// How a text in `prompt` is to be tokenized.
EncodeOptions read_encoding(const JsonField& body);

}  // namespace sfi
