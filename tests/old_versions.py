"""The quick tests that `make lowest` skips, because they themselves need a newer package than torchcal does."""

from importlib.metadata import distributions, version

import pytest
from packaging.version import Version

NEEDS = {
    ("torch", "2.11", "export and whole-graph compiling"): (
        "test_export.py",
        "test_a_calibrator_of_a_served_model_compiles_whole",
        "test_a_wrapper_serves_in_eval_mode_and_leaves_the_net_as_it_was[compile]",
        "test_a_wrapper_serves_in_eval_mode_and_leaves_the_net_as_it_was[export]",
        "test_dict_batches_and_structured_outputs",
        "test_predict_proba_runs_the_model_as_the_fit_did[True]",
        "test_a_step_around_forward_needs_no_change_and_forward_sees_only_real_inputs",
        "test_metrics_work_inside_transformed_and_compiled_code",
    ),
    ("torch", "2.11", "the settings of fp32_precision, and SWA checkpoints that hold no function"): (
        "test_tf32_neither_stalls_a_fit_nor_rounds_the_diagonal",
        "test_a_fit_leaves_the_precision_of_products_following_the_global_setting",
        "test_the_weights_that_training_ends_on_are_fitted[SWA",
    ),
    ("torch", "2.11", "the very labels that multinomial draws from a seed"): (
        "test_a_few_labels_that_all_missed_the_unstated_do_not_rule_it_out",
        "test_soft_labels_count_as_the_rows_that_they_mix",
        "test_a_weak_model_gets_its_temperature_above_the_grid",
        "test_the_best_checkpoint_is_kept_with_its_own_temperature",
        "test_a_trainers_own_metrics_are_logged_beside_ours",
        "test_the_first_releases_checkpoint_still_opens",
        "test_stored_states_go_on_opening",
        "test_a_callback_and_the_model_that_it_calibrated",
        "test_a_doubtful_repair_is_not_printed",
    ),
    ("lightning", "2.6", "its own command line with today's jsonargparse"): ("test_lightning_cli",),
    ("transformers", "5", "a tokenizer with no files"): ("test_a_pipeline_serves_calibrated_scores",),
    ("pyarrow", "24", "writing a UUID from pandas"): ("test_conversions_keep_every_column",),
    ("scikit-learn", "1.9", "its own pickles, and its newer arguments"): (
        "test_a_scikit_learn_classifier",
        "test_agrees_with_scikit_learn",
        "test_other_arguments_reach_the_estimator",
    ),
}


def skip_what_needs_newer_packages(items):
    for (package, least, what), names in NEEDS.items():
        if not any(distributions(name=package)) or Version(version(package)) >= Version(least):
            continue
        for item in items:
            if any(name in item.nodeid for name in names):
                item.add_marker(pytest.mark.skip(reason=f"needs {package} {least} for {what}"))
