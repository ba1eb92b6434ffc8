sfi_library(measure
  SOURCES
    bench.cpp bench_report.cpp check.cpp checked_device.cpp kernel_speed.cpp mix.cpp
    bench_rows.cpp link_speed.cpp random_checkpoint.cpp random_model.cpp step_speed.cpp time_split.cpp
    bounds.cpp budget.cpp default_sizes.cpp hardware.cpp sizing.cpp sizing_report.cpp
    eval/eval.cpp eval/eval_report.cpp eval/fidelity.cpp eval/statistics.cpp eval/task_run.cpp
    eval/tasks.cpp
    text/answer_checks.cpp text/document.cpp text/text_bench.cpp text/text_report.cpp
  PUBLIC sfi_coordinator
  PRIVATE Boost::headers)

add_executable(sfi_gpu_summary gpu_report/summary.cpp)
target_link_libraries(sfi_gpu_summary PRIVATE sfi_common)
