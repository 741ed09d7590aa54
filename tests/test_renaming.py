"""Names may say where, but never decide: under other names, preflight finds the same and init draws the same."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import TOY, TRAIN, python, weights
from registry import Case, case_named
from renaming import chosen_names, meaningless, renamed, user_classes, user_modules
from score import examine
from setups import digits, from_columns, mlp

from curry_train.infra.init import initialize, is_adaptive

SAMPLE = {
    "position tables": [
        "decoder_with_tied_embeddings",
        "hand_written_attention_masked_with_minus_infinity",
        "encoder_decoder_reverses_its_source",
        "class_token_and_positions_start_at_zero",
        "universal_transformer_applies_one_layer_three_times",
    ],
    "attention": [
        "masked_fill_hides_the_past_instead_of_the_future",
        "attention_heads_split_by_a_view_with_heads_first",
        "attention_dropout_not_tied_to_the_mode",
        "multihead_attention_on_conv_patches_attends_over_the_batch",
    ],
    "masks and dict batches": [
        "padded_rows_are_pooled_with_the_rest",
        "padded_rows_are_masked_out_of_the_pool",
        "graph_convolution_on_one_shared_graph",
        "pad_id_is_one_but_the_loss_ignores_zero",
        "dict_batches_and_a_loss_inside_the_model",
        "nested_batches_and_two_weighted_heads",
        "batches_carry_names_and_row_numbers",
        "top_half_passed_to_both_towers",
        "log_of_a_few_zero_readings",
    ],
    "norms and buffers": [
        "functional_batch_norm_always_in_training",
        "functional_batch_norm_updates_copies_of_its_statistics",
        "batch_norm_mode_inverted_by_an_override_of_train",
        "negative_norm_bias_kills_a_clamp",
        "layer_scale_of_one_millionth",
        "raw_measurements_standardized_by_the_model",
        "state_carried_between_consecutive_batches",
    ],
    "bare parameters": [
        "adapter_with_one_zero_factor",
        "hand_written_rnn_made_of_torch_zeros",
        "functional_filters_drawn_from_unscaled_randn",
        "cosine_head_with_a_learned_temperature",
        "temperature_is_a_bare_tensor",
    ],
    "heads and backbones": [
        "forecaster_predicts_raw_air_pressure",
        "sparse_experts_with_a_balance_loss",
        "task_heads_in_a_plain_dict",
        "softmax_on_the_second_of_two_heads",
        "new_head_on_a_frozen_backbone",
        "backbone_keys_lack_their_prefix",
        "frozen_teacher_copy_runs_under_no_grad",
    ],
    "optimizers and data sets": [
        "hand_written_sign_descent",
        "plain_sgd_at_a_fine_tuning_rate",
        "momentum_value_given_as_weight_decay",
        "momentum_value_lands_in_weight_decay",
        "adam_eps_underflows_in_float16",
        "one_cycle_sgd_with_weight_decay",
        "full_batch_lbfgs",
        "index_wrapped_by_the_batch_size",
    ],
    "libraries": [
        "llama_with_padding_labelled_minus_100",
        "fresh_gpt2_with_checkpointing_and_warmup",
        "bert_as_a_language_model_without_is_decoder",
        "fresh_timm_vit_with_smoothed_labels",
    ],
}
NAMES = [name for names in SAMPLE.values() for name in names]
STRATEGIES = ["auto", "xavier_uniform"]


def batches_carry_flags_that_the_step_does_not_need():
    x, y, vx, vy = digits()
    columns = {"pixels": (x, vx), "digit": (y, vy), "flags": (x[:, 20:28] > 0, vx[:, 20:28] > 0)}
    return from_columns(mlp(), columns, lambda model, batch: F.cross_entropy(model(batch["pixels"]), batch["digit"]))


class Swap(dict):
    """A renaming that changes only the names that it lists."""

    def __call__(self, name):
        return self.get(name, name)


def misnamed(case, **names):
    if isinstance(case, str):
        case = case_named(case)
    return pytest.param(case, Swap(names), id=f"{case.name}-{'-'.join(names.values())}")


MEANINGLESS = [pytest.param(case_named(name), meaningless, id=name) for name in NAMES]
MISLEADING = [
    misnamed("cross_entropy_written_with_logsumexp", embed="pos"),
    misnamed("binary_activations_with_a_straight_through_gradient", first="pos", head="query"),
    misnamed("gates_and_modulation_start_at_zero", embed="query"),
    misnamed("ode_field_evaluated_at_every_solver_step", embed="norm", field="attention", head="position_embedding"),
    misnamed("attention_pooling_with_softmax_over_time", score="norm", fc="embed"),
    misnamed("hand_written_attention_masked_with_minus_infinity", embed="pos", places="words"),
    misnamed("adapter_with_one_zero_factor", a="weight_v", b="bias"),
    misnamed("functional_filters_drawn_from_unscaled_randn", Net="LayerNorm"),
    misnamed("hypernetwork_writes_the_head", codes="weight", Net="Conv1D"),
    misnamed("plain_classifier", AdamW="SGD"),
    misnamed("momentum_value_given_as_weight_decay", SGD="AdamW"),
    misnamed("top_half_passed_to_both_towers", bottom="mask", digit="id"),
    misnamed("padded_rows_are_pooled_with_the_rest", mask="labels", x="attention_mask"),
    misnamed(Case(batches_carry_flags_that_the_step_does_not_need), flags="mask"),
]


def findings(setup):
    return [(finding.check, finding.severity) for finding in examine(setup).findings]


def weights_from(strategy, setup):
    torch.manual_seed(1)
    options = {"pretrained": setup.pretrained, "adaptive": is_adaptive(setup.optimizer), "verbose": False}
    initialize(setup.model, strategy, setup.train_data, setup.loss_fn, setup.step, **options)
    return [*setup.model.parameters(), *setup.model.buffers()]


@pytest.mark.parametrize(("case", "rename"), MEANINGLESS + MISLEADING)
def test_preflight_finds_the_same(case, rename):
    expected = findings(case.build())
    with renamed(case.build(), rename) as setup:
        assert findings(setup) == expected


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("case", "rename"), MEANINGLESS + MISLEADING)
def test_init_draws_the_same(case, rename, strategy):
    expected = weights_from(strategy, case.build())
    with renamed(case.build(), rename) as setup:
        torch.testing.assert_close(weights_from(strategy, setup), expected, rtol=0, atol=0)


def test_train_treats_an_optimizer_by_what_it_does(tmp_path):
    (tmp_path / "mine.py").write_text("import torch\n\nclass Descent(torch.optim.SGD): ...\n")
    for target in ("torch.optim.SGD", "mine.Descent"):
        python(*TRAIN, *TOY, f"optimizer._target_={target}", "trainer.max_steps=2", f"run_dir={target}", cwd=tmp_path)
    expected = weights(tmp_path / "torch.optim.SGD")
    torch.testing.assert_close(weights(tmp_path / "mine.Descent"), expected, rtol=0, atol=0)


# The renaming itself


def first_batch_and_loss(setup):
    torch.manual_seed(1)
    batch = next(iter(setup.train_data))
    return batch, setup.loss(batch)


@pytest.mark.parametrize("name", NAMES)
def test_renaming_leaves_no_name_and_the_same_loss(name):
    _, expected = first_batch_and_loss(case_named(name).build())
    with renamed(case_named(name).build()) as setup:
        batch, loss = first_batch_and_loss(setup)
        names = [kind.__name__ for kind in user_classes(setup)]
        names += [name for module in user_modules(setup) for name in chosen_names(module)]
    if isinstance(batch, dict):
        names += batch
    assert names
    assert [name for name in names if not re.fullmatch("n[0-9a-f]{8}", name)] == []
    torch.testing.assert_close(loss, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("case", "swap"), MISLEADING)
def test_misleading_names_replace_names_that_exist(case, swap):
    seen = set()

    def rename(name):
        seen.add(name)
        return swap(name)

    with renamed(case.build(), rename):
        assert seen >= swap.keys()


def test_old_names_work_for_the_case_and_not_for_the_product():
    with renamed(case_named("decoder_with_tied_embeddings").build()) as setup:
        assert "places" not in f"{setup.model} {list(setup.model.state_dict())}"
        asking = "hasattr(model, 'places')"
        assert eval(asking, {"__name__": "cases.initial_loss", "model": setup.model})
        assert not eval(asking, {"__name__": initialize.__module__, "model": setup.model})
