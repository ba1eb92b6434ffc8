sfi_library(worker
  SOURCES
    decoder.cpp fast_step.cpp forward.cpp gather.cpp logit_edits.cpp options.cpp plan.cpp
    relay.cpp selection.cpp slow_step.cpp step_layout.cpp step_tables.cpp support_histogram.cpp
    support_probe.cpp synthetic.cpp trigger.cpp worker.cpp working_set.cpp
  PUBLIC sfi_comm sfi_kvstore)
