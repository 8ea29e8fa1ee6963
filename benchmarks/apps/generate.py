"""Greedy tokens and their times, from an exporter's own library. It reads its job as JSON."""

import json
import sys
import time

library, folder, ids, count, threads = json.loads(sys.argv[1])
if library == "genai":
    import onnxruntime_genai as genai

    config = genai.Config(folder)
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model, rates = genai.Model(config), []
    for _ in range(6):
        params = genai.GeneratorParams(model)
        params.set_search_options(max_length=len(ids) + count, min_length=len(ids) + count)
        generator = genai.Generator(model, params)
        generator.append_tokens(ids)
        generator.generate_next_token()
        start = time.perf_counter()
        while not generator.is_done():
            generator.generate_next_token()
        rates.append((count - 1) / (time.perf_counter() - start))
    print(json.dumps([generator.get_sequence(0).tolist()[len(ids) :], sorted(rates)[3]]))
else:
    import torch
    from optimum import onnxruntime

    model, ids = getattr(onnxruntime, library).from_pretrained(folder), torch.tensor([ids])
    tokens = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )[0].tolist()
    print(json.dumps([tokens[1 if model.config.is_encoder_decoder else ids.shape[1] :], None]))
