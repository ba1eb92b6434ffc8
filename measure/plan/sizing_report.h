// What `sfi plan` prints.
#pragma once

#include <string>

#include "measure/plan/sizing.h"

namespace sfi {

std::string sizing_table(const std::string& model_name, const Sizing& sizing);
std::string sizing_json(const std::string& model_name, const Sizing& sizing);

}  // namespace sfi
