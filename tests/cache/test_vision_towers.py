"""The vision towers of transformers' models hit, with small random weights."""

import re

import torch
import transformers

import isoeval
from tests.cache.nets import counts, frozen
from tests.support import ROOT

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 32, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}


def generated(model, **inputs):
    result = model.generate(
        **inputs, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(result.logits)


def test_dinov2():
    net = frozen(transformers.Dinov2Model(transformers.Dinov2Config(**SIZES, image_size=8, patch_size=4)))
    images = torch.rand(4, 3, 8, 8)
    expected = net(images.flip(0)).pooler_output
    handle = isoeval.cache_module(net, per_sample=True)
    net(images[:3])
    torch.testing.assert_close(net(images.flip(0)).pooler_output, expected)
    assert counts(handle) == (3, 4, 0)


def test_llava_during_generate():
    vision = transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**TEXT), image_token_index=31
    )
    model, image = transformers.LlavaForConditionalGeneration(config).eval(), torch.rand(1, 3, 8, 8)
    prompts = [torch.tensor([[1, *[31] * 4, word]]) for word in (5, 6, 7)]
    handle = isoeval.cache_module(model.model.vision_tower)
    cached = [generated(model, input_ids=ids, pixel_values=image) for ids in prompts]
    assert counts(handle) == (2, 1, 0)
    handle.remove()
    assert torch.equal(cached[2], generated(model, input_ids=prompts[2], pixel_values=image))


def qwen():
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
    text = {**TEXT, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
    tokens = {"image_token_id": 31, "video_token_id": 30, "vision_start_token_id": 29, "vision_end_token_id": 28}
    config = transformers.Qwen2VLConfig(vision_config=vision, text_config=text, **tokens)
    return transformers.Qwen2VLForConditionalGeneration(config).eval()


def prompt_with(*rows):
    """Each image is 4 patches wide, and has the given number of rows."""
    ids = torch.tensor([[1, *(token for count in rows for token in (29, *[31] * count, 28)), 5]])
    pixels = [torch.rand(4 * count, 24, generator=torch.Generator().manual_seed(count)) for count in rows]
    grid = torch.tensor([[1, count, 4] for count in rows])
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == 31).int(),
        "pixel_values": torch.cat(pixels),
        "image_grid_thw": grid,
    }


def test_qwen2_vl_during_generate():
    model = qwen()
    handle = isoeval.cache_module(model.model.visual)
    first, second = (generated(model, **prompt_with(2, 4)) for _ in range(2))
    assert (counts(handle), torch.equal(first, second)) == ((1, 1, 0), True)


def test_qwen2_vl_hits_for_each_image_with_the_documented_recipe():
    model = qwen()
    expected = generated(model, **prompt_with(6, 2))
    (recipe,) = re.findall(r"```python\n(tower = .*?)```", (ROOT / "docs" / "caching.md").read_text(), re.DOTALL)
    names = {"model": model, "isoeval": isoeval, "torch": torch}
    exec(recipe, names)
    generated(model, **prompt_with(2, 4))
    torch.testing.assert_close(generated(model, **prompt_with(6, 2)), expected)
    assert counts(names["handle"]) == (1, 3, 0)
