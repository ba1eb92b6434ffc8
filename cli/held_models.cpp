#include "cli/held_models.h"

#include "comm/wire.h"
#include "kvstore/kv_identity.h"

namespace sfi {

HeldModel HeldModels::hold(const Storage& storage) {
  ModelConfig whole = checkpoint_.config();
  control_.agree([&] {
    whole.heads = with_kv_type(whole.heads, storage.kv);
    if (weights_.contains(storage.weights)) return;
    weights_.emplace(storage.weights,
                     checkpoint_.own_weights({share_, storage.weights, num_threads_}));
  });
  return {share_.cut(whole), weights_.at(storage.weights).weights(), whole, share_.split};
}

Digest HeldModels::identify_share(const HeldModel& model) {
  const auto [entry, is_new] =
      identities_.try_emplace({model.config.heads.kv_type, &model.weights});
  if (is_new) entry->second = kv_identity(model.config, model.weights, num_threads_);
  return entry->second;
}

Digest HeldModels::identify_pages(const HeldModel& model) {
  const std::vector<Digest> by_rank = wire::all_gather(control_, identify_share(model));
  std::vector<Digest> by_member;
  for (const int rank : mesh_.members_of(mesh_.group_of(control_.rank())))
    by_member.push_back(by_rank[rank]);
  return member_identity(by_member, share_.head_part());
}

void HeldModels::let_go() {
  for (auto& [type, weights] : weights_) weights.let_go();
}

}  // namespace sfi
