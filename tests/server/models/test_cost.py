from tests.support.checkpoints import GEMMA4_EXPERTS, GEMMA4_SHARED, HYBRID_EXPERTS, random_model, save
from tests.support.engines import Bench, load, order
from tokometer.models.config import CacheSizes
from tokometer.models.cost import CostModel, visible_pairs

WHOLE_PANELS = {"hidden_size": 64, "vocab_size": 320, "intermediate_size": 64, "num_attention_heads": 4}


def test_costs_follow_the_shapes(tmp_path):
    model = random_model(vocab_size=320, hidden_size=64, intermediate_size=128, num_attention_heads=4)
    cost = CostModel(load(save(model, tmp_path))[1])
    layers, head = 2 * (64 * (64 + 32 + 32) + 64 * 64 + 3 * 64 * 128), 320 * 64
    kv_bytes, pair_operations = 2 * 2 * 2 * 16 * 2, 2 * 4 * 4 * 16
    assert cost.step([(9, 10)], 1) == (
        4 * (layers + head) + 10 * kv_bytes,
        2 * (layers + head) + 10 * pair_operations,
    )
    assert cost.step([(0, 3), (4, 5)], 0) == (4 * layers + 8 * kv_bytes, 8 * layers + 11 * pair_operations)


def test_a_step_pays_for_its_active_experts_and_recurrent_states(tmp_path):
    # Sizes that fill whole panels, so that no padding hides in the bytes.
    shape = {"hidden_size": 64, "vocab_size": 320, "head_dim": 32, "num_attention_heads": 2}
    delta = {"linear_num_value_heads": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 4}
    experts = {"num_experts": 63, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
    model = random_model("qwen3_5_moe_text", **HYBRID_EXPERTS | shape | delta | experts)
    bench = Bench(load(save(model, tmp_path))[1])
    bench.run(order(0, range(9), 2))
    step = bench.reports[-1].step

    channels, state = 2 * 2 * 16 + 128, 32 * 16 * 4
    mixers = 2 * 64 * (channels + 128 + 2 * 32 + 128) + 64 * (2 * 64 + 2 * 64 + 64)
    weights = mixers + 3 * (64 * 64 + 3 * 64 * (3 * 64 + 128)) + 320 * 64
    assert step.bytes_read == 4 * weights + 2 * 4 * (state + 3 * channels) + 10 * 2 * 64 * 2
    assert step.operations == 2 * weights + 2 * (7 * state + 2 * 4 * channels) + 10 * 4 * 64


def test_shared_layers_read_a_cache_that_they_do_not_own_and_tables_are_only_looked_up(tmp_path):
    tables = {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 320}
    _, model = load(save(random_model("gemma4_text", **GEMMA4_SHARED | WHOLE_PANELS | tables), tmp_path))
    window_kv = 2 * 2 * 16 * 2
    full_kv = 2 * 2 * 32 * 2
    assert (model.config.window_bytes_per_token, model.config.kv_bytes_per_token) == (2 * window_kv, full_kv)
    caches = [cache for cache in model.new_caches(CacheSizes(7, window_pages=3)) if cache is not None]
    assert [len(cache) for cache in caches] == [3, 3, 7, 3, 7]
    assert [id(cache) for cache in caches[3:]] == [id(cache) for cache in caches[1:3]]

    queries_and_outputs = 2 * 64 * 4 * (3 * 16 + 2 * 32)
    keys_and_values = 2 * 64 * 2 * (2 * 16 + 32)
    mlps = 3 * 64 * (3 * 64 + 2 * 128)
    weights = queries_and_outputs + keys_and_values + mlps + 5 * 3 * 64 * 64 + 320 * 64
    assert model.weight_bytes == 4 * (weights + 5 * 320 * 64)
    assert CostModel(model).step([(49, 50)], 1) == (
        4 * weights + 3 * 19 * window_kv + 2 * 50 * full_kv,
        2 * weights + 4 * 4 * (3 * 19 * 16 + 2 * 50 * 32),
    )


def test_a_step_pays_for_an_mlp_and_the_active_experts_beside_it(tmp_path):
    experts = {"num_experts": 64, "moe_intermediate_size": 64, "global_head_dim": 64}
    _, model = load(save(random_model("gemma4_text", **GEMMA4_EXPERTS | WHOLE_PANELS | experts), tmp_path))
    bench = Bench(model)
    bench.run(order(0, range(9), 2))
    attention = 64 * 16 * (4 + 2 + 2 + 4) + 64 * 64 * (4 + 1 + 4)  # the full layer has no values
    weights = attention + 2 * (64 * 64 + (1 + 3) * 3 * 64 * 64) + 320 * 64
    assert bench.reports[-1].step.bytes_read == 4 * weights + 10 * 2 * 2 * (2 * 16 + 64)


def test_a_window_bounds_the_pairs():
    assert visible_pairs(5, 3) == 1 + 2 + 3 + 3 + 3
