#include "worker/slow/relay.h"

namespace sfi {

// Queries have reached every rank after size - 1 hops. Results join the messages from hop 2 on.
Relay::Message Relay::message_at(const Layer& layer, int hop) const {
  const int64_t query_size = layer.heads.query_size();
  const int64_t result_size = partial_size(layer.heads);
  const Blocks& rows = layer.layout.rows;
  const int64_t num_queries = hop < ring_.size() ? rows.size(owner_at(hop)) : 0;
  const int64_t num_results = hop >= 2 ? rows.size(owner_at(hop - 1)) : 0;
  Message message{
      {{layer.layout.gathered.of(layer.gathered, owner_at(hop)), num_queries, query_size},
       query_size},
      {{rows.times(result_size).of(layer.partials, owner_at(hop - 1)), num_results, result_size},
       query_size}};
  const int64_t query_bytes = message.queries.packed_bytes();
  message.bytes = buffers_.at(hop % 2).span().first(query_bytes + message.results.packed_bytes());
  message.queries.packed = message.bytes.first(query_bytes);
  message.results.packed = message.bytes.subspan(query_bytes);
  return message;
}

Aside Relay::start_hop(const Layer& layer, int hop) {
  const Message held = message_at(layer, hop - 1);
  const Message coming = message_at(layer, hop);
  const bool has_queries = hop < ring_.size();
  const bool has_results = hop >= 3;
  const auto travelling = [&](const Message& message) {
    const int64_t query_bytes = message.queries.packed.size();
    return message.bytes.first(has_results ? message.bytes.size() : query_bytes)
        .subspan(has_queries ? 0 : query_bytes);
  };
  Aside work{};
  timeline_.run(Phase::ring, [&] {
    work = device_.run_aside([&] {
      if (hop == 1) {
        ring_.pass_and_spread(travelling(held), travelling(coming), layer.gathered.as<std::byte>(),
                              layer.layout.travelling_kv.times(sizeof(float)));
      } else {
        ring_.pass(travelling(held), travelling(coming));
      }
    });
  });
  return work;
}

// A rank attends to its own block last, so that this work overlaps the last transfer.
void Relay::run(const Layer& layer) {
  const int64_t most_rows = layer.layout.rows.largest();
  for (DeviceArray<std::byte>& buffer : buffers_)
    buffer.resize(most_rows * partial_size(layer.heads) * int64_t{sizeof(float)});
  incoming_.resize(most_rows * partial_size(layer.heads));

  device_.pack(message_at(layer, 0).queries);
  device_.join(start_hop(layer, 1));
  layer.on_kv();
  for (int hop = 1; hop <= ring_.size(); ++hop) {
    const Aside next = start_hop(layer, hop + 1);
    device_.unpack(message_at(layer, hop).queries);
    layer.attend(owner_at(hop));
    device_.join(next);
    const PackArgs own = message_at(layer, hop + 1).results;
    if (hop >= 2 && own.rows.count > 0) {
      PackArgs others = own;
      others.rows.data = incoming_.span().first(own.rows.data.size());
      device_.unpack(others);
      device_.merge({layer.heads, others.rows.data, own.rows.data});
    }
    if (hop < ring_.size()) device_.pack(own);
  }
}

}  // namespace sfi
