PYTHON ?= python3
LEROBOT_PYTHON ?= python3.12
BIN := .venv/bin
RL_PREP := $(BIN)/rl-prep
INSTALLED := .venv/.installed
DEMO := out/demo

# For your own data: make fetch DATASET=owner/name, then make critic and make shard.
STORE ?= data/store
CRITIC ?= data/critic
CHUNKS ?= data/chunks
DERIVED ?= data/derived
MERGED ?= data/merged
EDITED ?= data/edited
PAIRS ?= data/pairs
SHARDS ?= data/shards
EXPORTED ?= data/exported

# A value is text, which neither make nor the shell may read as code. make expands what the command line set as it
# exports it, unless that is stopped here. The functions below take a variable's name, and quote its value.
$(foreach name,$(.VARIABLES),$(if $(filter command,$(origin $(name))),$(eval override $(name) := $$(value $(name)))))
define NEWLINE


endef
export NEWLINE
quote = '$(subst $(NEWLINE),'"$$NEWLINE"',$(subst ','\'',$(1)))'
text = $(call quote,$(value $(1)))
# $(call flag,val,VAL) gives --val VALUE where VAL is set, and $(call switch,compact,COMPACT) gives --compact.
flag = $(if $(value $(2)),--$(1) $(call text,$(2)))
switch = $(if $(filter-out 0 no false,$(value $(2))),--$(1))
# $(call each,--scale,SCALE) gives --scale ITEM for each item. Spaces part the items, unless they follow a backslash.
each = $(foreach item,$(subst \ ,%20,$(subst %,%25,$(value $(2)))),$(1) $(call quote,$(subst %25,%,$(subst %20, ,$(item)))))
# In ARGS, quotes group words as in a shell, and nothing is expanded.
REQUOTE := import shlex, sys; sys.tracebacklimit = 0; print(shlex.join(shlex.split(sys.argv[1])))
MORE = $(if $(strip $(value ARGS)),$(or $(shell $(call text,PYTHON) -c '$(REQUOTE)' $(call quote,$(subst $(NEWLINE), ,$(value ARGS)))), \
	$(error ARGS has a quote that is not closed. Close it, or put a backslash before it)))

CHOICE = $(call flag,episodes,EPISODES) $(call flag,exclude,EXCLUDE) $(call flag,where,WHERE)
BUILD = $(call flag,val,VAL) $(call flag,val-episodes,VAL_EPISODES) $(call flag,seed,SEED) $(call flag,scaling,SCALING) $(CHOICE) \
	$(call flag,rows,ROWS)
COMMON = $(call switch,overwrite,OVERWRITE) $(MORE)
LATEST = $(if $(value FROM),FROM,$(shell test -f $(call text,CRITIC)/manifest.json && echo CRITIC || echo STORE))

.DEFAULT_GOAL := help
.PHONY: help install demo test test-floors test-lerobot lint fetch derive edit merge critic pairs chunks shard inspect \
	view export push clean bench bench-scale examples example-world-model example-latents example-critic example-better-policy example-policy example-goals \
	example-record example-collect

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-20s %s\n", $$1, $$2}' Makefile
	@echo "critic, pairs and chunks also take VAL, VAL_EPISODES, SEED, SCALING, EPISODES, EXCLUDE, WHERE and ROWS."
	@echo "The targets that write also take OVERWRITE=1, and ARGS=\"...\" for any other option."
	@echo "STORES, SCALE, RENAME, SELECT, DROP and REGION are lists. Put a backslash before a space that is part of an item."

install: $(INSTALLED) ## Create .venv with the pinned development versions

$(INSTALLED): pyproject.toml constraints.txt
	$(call text,PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install ## Run fetch, build and shard on the Doom and Crafter episodes in examples/
	$(RL_PREP) fetch examples/data/doom -o $(DEMO)/doom --overwrite
	$(RL_PREP) build-windows $(DEMO)/doom -o $(DEMO)/doom-windows --context 9 --overwrite
	$(RL_PREP) shard $(DEMO)/doom-windows -o $(DEMO)/doom-shards --resize 60x80 --batch-size 12 --overwrite
	$(RL_PREP) fetch examples/data/crafter -o $(DEMO)/crafter --overwrite
	$(RL_PREP) build-critic $(DEMO)/crafter -o $(DEMO)/crafter-critic --target ainventory_wood --when increase \
		--size 800 --val 0.2 --overwrite
	$(RL_PREP) shard $(DEMO)/crafter-critic -o $(DEMO)/crafter-shards --overwrite
	$(BIN)/python examples/load_shard.py $(DEMO)/doom-shards $(DEMO)/crafter-shards

test: install ## Run the tests
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(MORE)

# The oldest av, huggingface_hub and obstore that pyproject.toml allows, and the HTTP client of that huggingface_hub.
FLOORS := av==15.0.0 huggingface_hub==1.33.0 obstore==0.11.0 httpx==0.29.0 httpcore==1.0.9
FLOOR_TESTS := tests/exporting/test_video_copies.py tests/exporting/test_export.py \
	tests/disk/test_video_tags.py tests/disk/test_decoder_pool.py \
	tests/compatibility/test_format_v1.py tests/ingest/test_videos.py \
	tests/sources/formats/test_lerobot.py tests/sources/places/test_hub.py \
	tests/remote/test_services.py tests/sharing/test_push.py
AT_FLOORS := PYTHONPATH=$(call text,CURDIR)/.venv-floors

.venv-floors/.installed: Makefile $(INSTALLED)
	rm -rf .venv-floors
	$(BIN)/pip install --quiet --no-deps --target .venv-floors $(FLOORS)
	touch $@

# The pytest plugin that the newer huggingface_hub registers is missing from the older one.
test-floors: .venv-floors/.installed ## Run the video, Hub and bucket tests on the oldest av, huggingface_hub and obstore
	$(AT_FLOORS) $(BIN)/python -c 'import av, huggingface_hub as hub; \
		found = {f"{package.__name__}=={package.__version__}" for package in (av, hub)}; \
		assert found <= set("$(FLOORS)".split()), f"{found} were imported, not the floors"'
	$(AT_FLOORS) $(BIN)/pytest -p no:huggingface_hub -n auto --maxprocesses 4 --dist worksteal $(FLOOR_TESTS) $(MORE)

.venv-lerobot/.installed: pyproject.toml
	$(call text,LEROBOT_PYTHON) -m venv .venv-lerobot
	.venv-lerobot/bin/pip install --quiet --editable ".[dev]" "lerobot[training,diffusion,pusht]==0.7.1"
	.venv-lerobot/bin/pip check
	touch $@

test-lerobot: .venv-lerobot/.installed ## Run the tests beside LeRobot; downloads gigabytes [LEROBOT_PYTHON]
	.venv-lerobot/bin/pytest -n auto --maxprocesses 4 --dist worksteal $(MORE)

lint: install ## Run ruff on everything, and strict mypy and the check of the layers on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fetch: install ## DATASET=owner/name [STORE REVISION CONFIG SPLIT SUBDIR EPISODES MAX_EPISODES CAMERA ALIGNMENT]
	@test -n $(call text,DATASET) || { echo "Name the episodes: make fetch DATASET=owner/name, or a folder."; exit 2; }
	$(RL_PREP) fetch $(call text,DATASET) -o $(call text,STORE) $(call flag,revision,REVISION) $(call flag,config,CONFIG) \
		$(call flag,split,SPLIT) $(call flag,subdir,SUBDIR) $(call flag,episodes,EPISODES) \
		$(call flag,max-episodes,MAX_EPISODES) $(call flag,camera,CAMERA) $(call flag,alignment,ALIGNMENT) $(COMMON)

critic: install ## Build a critic set [STORE CRITIC TARGET WHEN THRESHOLD LABELS SUCCESS CONTEXT STRIDE SIZE REDRAW=1]
	$(RL_PREP) build-critic $(call text,STORE) -o $(call text,CRITIC) $(call flag,target,TARGET) $(call flag,when,WHEN) \
		$(call flag,threshold,THRESHOLD) $(call flag,labels,LABELS) $(call flag,size,SIZE) \
		$(call flag,context,CONTEXT) $(call flag,stride,STRIDE) $(call flag,success,SUCCESS) \
		$(call switch,redraw,REDRAW) $(BUILD) $(COMMON)

pairs: install ## Build preference pairs [STORE PAIRS LENGTH SIZE MARGIN]
	$(RL_PREP) build-pairs $(call text,STORE) -o $(call text,PAIRS) $(call flag,length,LENGTH) $(call flag,size,SIZE) \
		$(call flag,margin,MARGIN) $(BUILD) $(COMMON)

chunks: install ## Build action chunks [STORE CHUNKS HORIZON HISTORY START RELATIVE ANGLES KEYS SCALE]
	$(RL_PREP) build-chunks $(call text,STORE) -o $(call text,CHUNKS) $(call flag,horizon,HORIZON) $(call flag,history,HISTORY) \
		$(call flag,start,START) $(call flag,relative,RELATIVE) $(call flag,angles,ANGLES) $(call flag,keys,KEYS) \
		$(call each,--scale,SCALE) $(BUILD) $(COMMON)

derive: install ## NAME=stream, and MODEL, FUNCTION or TABLE [STORE DERIVED OBS CONTEXT RESIZE DTYPE DEVICE ROLE ALIGNMENT]
	$(RL_PREP) derive $(call text,STORE) -o $(call text,DERIVED) $(call flag,name,NAME) $(call flag,model,MODEL) \
		$(call flag,function,FUNCTION) $(call flag,table,TABLE) $(call flag,obs,OBS) \
		$(call flag,context,CONTEXT) $(call flag,resize,RESIZE) $(call flag,dtype,DTYPE) \
		$(call flag,device,DEVICE) $(call flag,role,ROLE) $(call flag,alignment,ALIGNMENT) $(COMMON)

edit: install ## Clean a store [STORE EDITED TRIM_IDLE=1 SPANS CUT FPS DELTA TASKS SELECT DROP RENAME REGION]
	$(RL_PREP) edit $(call text,STORE) -o $(call text,EDITED) $(call switch,trim-idle,TRIM_IDLE) $(call flag,spans,SPANS) \
		$(call flag,cut,CUT) $(call flag,fps,FPS) $(call flag,delta,DELTA) $(call flag,tasks,TASKS) \
		$(call each,--select,SELECT) $(call each,--drop,DROP) $(call each,--rename,RENAME) $(call each,--region,REGION) $(COMMON)

merge: install ## STORES="data/a data/b" [MERGED RENAME DROP PAD=1 PAD_TO MIX_RATES=1]
	@test -n $(call text,STORES) || { echo 'Name the stores: make merge STORES="data/a data/b".'; exit 2; }
	$(RL_PREP) merge $(call each,,STORES) -o $(call text,MERGED) $(call each,--rename,RENAME) $(call each,--drop,DROP) \
		$(call switch,pad,PAD) $(call flag,pad-to,PAD_TO) $(call switch,mix-rates,MIX_RATES) $(COMMON)

inspect: install ## Audit the critic set, or else the store [FROM]
	$(RL_PREP) inspect $(call text,$(LATEST)) $(MORE)

view: install ## Open the critic set, or else the store, in the browser [FROM]
	$(RL_PREP) view $(call text,$(LATEST)) $(MORE)

shard: install ## Shard the critic set, or else the store [FROM SHARDS RESIZE BATCH_SIZE NORMALIZE DTYPE SEED COMPACT=1]
	$(RL_PREP) shard $(call text,$(LATEST)) -o $(call text,SHARDS) $(call flag,resize,RESIZE) $(call flag,batch-size,BATCH_SIZE) \
		$(call flag,normalize,NORMALIZE) $(call flag,dtype,DTYPE) $(call flag,seed,SEED) \
		$(call switch,compact,COMPACT) $(COMMON)

export: install ## FORMAT=lerobot or parquet, of the critic set or else the store [FROM EXPORTED LINK=1 FPS CODEC RESIZE]
	$(RL_PREP) export $(call text,$(LATEST)) -o $(call text,EXPORTED) $(call flag,format,FORMAT) $(call flag,fps,FPS) \
		$(call flag,codec,CODEC) $(call flag,resize,RESIZE) $(call switch,link,LINK) $(COMMON)

push: install ## Upload the critic set, or else the store: TO=s3://bucket/name [FROM]
	@test -n $(call text,TO) || { echo "Name the address: make push TO=hf://owner/name, or a bucket's."; exit 2; }
	$(RL_PREP) push $(call text,$(LATEST)) $(call text,TO) $(COMMON)

examples: example-world-model example-latents example-critic example-better-policy example-policy example-goals example-record example-collect ## Run every example

example-world-model: install ## Train a next-frame model on Doom shards, with nothing but torch
	$(RL_PREP) fetch examples/data/doom -o out/examples/doom --overwrite
	$(RL_PREP) shard out/examples/doom -o out/examples/doom-shards --context 2 --resize 48x64 --batch-size 8 \
		--val 0.25 --seed 1 --overwrite
	$(BIN)/python examples/world_model.py out/examples/doom-shards

example-latents: install ## Train a world model on DINOv2 latents of the Doom frames; downloads 90 MB
	$(BIN)/python examples/latent_world_model.py examples/data/doom out/examples

example-critic: install ## Train a Crafter critic with and without context, and make rewards with it
	$(BIN)/python examples/critic.py examples/data/crafter out/examples

example-better-policy: install ## Train a progress critic, and a policy on the rows that it likes
	$(BIN)/python examples/better_policy.py out/examples

example-policy: install ## Train a chunked policy on Pendulum demonstrations, and let it act
	$(BIN)/python examples/policy.py out/examples

example-goals: install ## Train to reach goals under torchrun, stop, and resume
	rm -rf out/examples/car
	$(BIN)/python examples/record_gymnasium.py out/examples/car --env MountainCar-v0 --episodes 100 --hold 12
	$(RL_PREP) build-goals out/examples/car -o out/examples/car-goals --mix geometric=1 --gamma 0.8 --overwrite
	rm -f out/examples/goals.ckpt
	$(TORCHRUN) examples/goals.py out/examples/car-goals out/examples/goals.ckpt --stop-at 700
	$(TORCHRUN) examples/goals.py out/examples/car-goals out/examples/goals.ckpt --stop-at 2000

TORCHRUN = OMP_NUM_THREADS=1 $(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1

example-record: install ## Record Gymnasium episodes into a store, and inspect it
	rm -rf out/examples/cartpole
	$(BIN)/python examples/record_gymnasium.py out/examples/cartpole
	$(RL_PREP) inspect out/examples/cartpole

example-collect: install ## Collect, train and collect again, with a kill on the way
	rm -rf out/examples/car-recordings out/examples/car-recordings.ckpt
	$(BIN)/python examples/collect_and_train.py out/examples --kill-in 25; test $$? -eq 137
	$(BIN)/python examples/collect_and_train.py out/examples

.venv-peers/.installed: benchmarks/peers.txt
	$(call text,PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement benchmarks/peers.txt
	.venv-peers/bin/pip install --quiet --no-deps mosaicml-streaming==0.13.0
	touch $@

.venv-robot/.installed: benchmarks/robot_peers.txt pyproject.toml
	$(call text,LEROBOT_PYTHON) -m venv .venv-robot
	.venv-robot/bin/pip install --quiet --requirement benchmarks/robot_peers.txt
	touch $@

# The robot job's peers take several gigabytes, Python 3.12 and FFmpeg. ROBOT=0 leaves that part out.
ROBOT ?= 1
WITH_ROBOT = $(call switch,robot,ROBOT)

bench: install .venv-peers/.installed $(if $(WITH_ROBOT),.venv-robot/.installed) ## Measure speed beside peers and limits [ROBOT=0]
	$(BIN)/python -m benchmarks.speed $(if $(WITH_ROBOT),,--without robot --without lerobot) $(MORE)

bench-scale: install .venv-peers/.installed $(if $(WITH_ROBOT),.venv-robot/.installed) ## Measure how time and memory grow; needs Chromium [ROBOT=0]
	$(BIN)/python -m benchmarks.scale $(MORE)

clean: ## Remove out/ and the caches; data/ and the environments stay
	rm -rf out build dist .mypy_cache .pytest_cache .ruff_cache .import_linter_cache .hypothesis
	find rl_prep tests examples benchmarks -name __pycache__ -prune -exec rm -rf {} +
