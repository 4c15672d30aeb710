"""Image labelling: a CSV of file names in, a colour and a shape for each image out."""

from pathlib import Path

import beam_llm

SHAPES = Path(__file__).parent / "data/shapes"
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# In one piece, an image is 67 of this model's tokens. In tiles it is over 1,000, which is slow on a CPU.
ENGINE = {"max_model_len": 1024, "vllm_server_kwargs": {"mm-processor-kwargs": {"do_image_splitting": False}}}
PROMPTS = {
    "colour": {"prompt_template": "What colour is the shape?", "output_choices": ["Red", "Blue", "Green"]},
    "shape": {"prompt_template": "What shape is this?", "output_choices": ["Square", "Circle", "Triangle"]},
}


def main(output="out/shapes.jsonl", **options):
    run = beam_llm.run_inference(
        SHAPES / "index.csv",
        MODEL,
        output,
        image_columns="file",
        image_root=SHAPES,
        prompts=PROMPTS,
        max_new_tokens=8,
        **ENGINE,
        **options,
    )
    print(f"Wrote {run.get_result()['rows']} rows to {run.output_table}")


if __name__ == "__main__":
    main()
