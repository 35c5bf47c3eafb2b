"""The method's tuned constants, each with its reason. Every stage of a report records them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Regularization:
    """How far a fit trusts the original weights over the data. Each kind of model has its own."""

    # The original second matrix counts for this many rows, plus this share of all the rows.
    prior_rows: int = 100
    prior_share: float = 0.0
    # A unit that is silent on the data may fire elsewhere. Each is credited with this multiple of
    # the mean activity, which keeps those with large outputs and holds them still in refinement.
    unseen_activity: float = 0.0
    # The share of the earlier blocks' error that a block aims to undo. Most of that error cannot be
    # told from the block's input, and a fit that chases it adds noise in every layer anew.
    correction: float = 0.6
    # The share of the identity that is mixed into the Fisher metric, which few rows estimate.
    metric_damping: float = 0.02
    # How much a unit's measured leverage counts in selection, from 0 to 1. It is noisy.
    leverage_power: float = 0.4
    # Rows that are much alike want smaller steps of refinement, and their light ones thinned out.
    rate_scale: float = 1.0
    most_rows_per_unit: int | None = None
    # Times the usual breadth. A changed picture takes the place of a new one, and costs more.
    breadth_scale: float = 1.0


@dataclass(frozen=True)
class Recipe:
    # A model with one job is calibrated on that job. A language model meets text unlike any sample.
    one_job: Regularization = Regularization()
    open_ended: Regularization = Regularization(
        prior_rows=500, unseen_activity=0.15, metric_damping=0.15, leverage_power=0.6
    )
    # Neighbouring frames of speech are much alike, so there are far fewer independent rows.
    frames: Regularization = Regularization(prior_share=0.4, unseen_activity=0.03)
    # A few hundred pictures show few of the things that a model knows.
    pictures: Regularization = Regularization(
        prior_share=0.1,
        unseen_activity=1.5,
        correction=1.0,
        metric_damping=0.3,
        leverage_power=0.0,
        rate_scale=0.6,
        most_rows_per_unit=15,
        breadth_scale=0.25,
    )

    # DATA. Short windows show more documents for the same tokens, and cost less.
    short_windows: tuple[tuple[int, float], ...] = (128, 0.45), (256, 0.35)
    # Where a window is this many times the model's features, attention over it would be most of a
    # step, so training has fewer. Others keep theirs: positions that are seldom seen get worse.
    narrow_model_windows: tuple[tuple[int, float], ...] = (128, 0.55), (256, 0.39)
    narrow_model_length: int = 8
    # Tokens of one document are alike, so windows are picked from a text several times too long.
    text_surplus: int = 7
    largest_text_surplus: int = 3_000_000
    # Only the start of a large hub dataset is read, so its shards are mixed. With a buffer of fewer
    # rows, `datasets` hands them over one by one, many times more slowly.
    hub_buffer_rows: int = 320
    # Rows compete for variety in small groups, so that odd text cannot take over. Each costs a few
    # tokens more than it has, or a row of one rare word would always win.
    variety_candidates: int = 64
    variety_row_cost: int = 3
    # Longer samples of a model's own text cost more for each token, and drift into repetition.
    generated_length: int = 192
    # Short rows leave later positions unseen, so this share of the tokens is rows run together.
    # Whisper pads every clip to 30 seconds, and would be calibrated mostly on silence.
    long_share: float = 0.05
    padded_long_share: float = 0.5
    # Clips come round again at these speeds, since speech is scarce.
    clip_speeds: tuple[float, ...] = 0.9, 1.0, 1.1
    # A classifier is sure of its training rows, and errs in doubt. Two in one often disagree.
    twos_share: float = 1 / 3
    # A clip or a picture gives a decoder few words, so its target runs on, partly garbled.
    run_on_to: int = 128
    full_run_on_every: int = 16
    garbled_share: float = 0.3
    # As in the pretraining of masked language models.
    masked_share: float = 0.15

    # BREADTH. The share of the tokens that probe what the data lacks.
    convert_breadth: float = 0.15
    recover_breadth: float = 0.2
    # Openings reach the usual languages surely, and neighbours whatever else a model knows.
    openings_share: float = 0.5
    # A longer sample wanders back to what the model knows best.
    probing_length: int = 96
    prompt_neighbours: int = 8
    row_neighbours: int = 24
    most_leads: int = 4096
    # Writing a token costs more than training on it.
    probing_passes: int = 6
    # A source with a small weight still holds out this share, so that its figures mean something.
    least_held_out_share: float = 0.25

    # SENSITIVITY. A confident model's Fisher metric rests on a few examples. Softening spreads it.
    fisher_temperature: float = 2.0
    # A (d, d) covariance needs several times d rows, and a unit that seldom fires needs more.
    fisher_rows_per_feature: int = 8
    fisher_share: float = 0.1
    fisher_most_tokens: int = 32_768
    # Every row counts for this share of the mean as well, even if no output depends on it.
    weight_floor: float = 0.5
    # No row counts for more than this many typical rows, even if its stream is nearly constant.
    heaviest_row: float = 10
    # A unit with this share of the median activity gets half its own leverage and half the usual.
    doubtful_activity: float = 0.1
    # A huge unit saturates whatever reads it, so its gradient is tiny though its loss is ruinous.
    least_leverage: float = 0.7
    # A feature that is scaled to almost nothing is not asked to make up for earlier errors.
    faint_scale: float = 0.1
    # An expert also learns from its siblings' tokens, so that one which is seldom chosen fits.
    borrowed_weight: float = 0.05
    borrowed_rows_per_unit: int = 4

    # FITTING. Scarce rows are made up to this many for each unit. A copy strays by this share of
    # the distance between two rows, or by less if it has few fellows, since it grows less real.
    balanced_rows_per_unit: int = 12
    stray: float = 0.4
    copies_for_full_stray: int = 5
    # The slope, over a unit's spread, at which SiLU stands in for ReLU and still has a gradient.
    relu_sharpness: float = 12.0
    # A fitted form of unit is less sure beyond the data, so it must win by this share.
    form_margin: float = 0.01
    # Enough to rank the units and start the down projection. Refinement uses every row.
    solve_rows_per_unit: int = 12
    # Dropping several at once saves time, but two near-copies each look free to drop.
    units_dropped_at_once: int = 32

    # ALLOCATION. Of the planned width. Layers are measured alone, but neighbours stand in for each
    # other, so several very narrow ones cost far more than their sum.
    narrowest_allocation: float = 0.7
    # Each layer's effect takes a pass of its own, so it gets this share of the tokens.
    effect_share: float = 1 / 64
    # A smaller predicted gain is within the error of so few tokens.
    allocation_worth_telling: float = 0.15

    # A QUALITY BUDGET. The search chooses by the held-out rows, so it leaves some of a limit spare.
    budget_aim: float = 0.9
    narrowest_budget_share: float = 0.125
    # The rough conversion counts as this share of the budget, against what is measured later.
    budget_prior: float = 0.2
    most_block_trials: int = 4

    # REFINEMENT. Each rate is relative to the scale of what it moves, so one set serves all models.
    gate_rate: float = 0.01
    up_rate: float = 0.005
    down_rate: float = 0.035
    bias_rate: float = 0.002
    # A block that lost few units starts near its optimum, so its steps are down to this small.
    least_rate_scale: float = 0.25
    # One huge unit must not hold all the others still, so it counts for this many medians at most.
    largest_usual_square: float = 20
    # Up only rescales a unit by a little, which does no harm where the data is silent.
    most_up_damping: float = 0.15
    # Few enough for many steps, and enough for fast products.
    refine_batch_rows: int = 512
    # With few rows the steps overshoot. Rows kept out of the fit choose how much of the way to go.
    validation_share: float = 0.05
    shares_of_the_way: tuple[float, ...] = 1.0, 0.85, 0.7, 0.5, 0.3, 0.15, 0.05
    # Of refinement and recovery alike. Both are short, so Adam's memory is too.
    betas: tuple[float, float] = 0.9, 0.99
    warmup_share: float = 0.05

    # RECOVERY. Tokens in a step, for each square root of the budget: a long run wants quiet steps.
    step_tokens: float = 1.5
    # The peak rate holds the loss this share above its minimum, or less in a run of few steps.
    noise_floor: float = 0.25
    steps_for_full_floor: int = 500
    # Over the weights' size. Beyond it, steps are no longer small.
    most_relative_rate: float = 0.006
    # Most of a loss on labels is the data's own doubt, which no training removes.
    reducible_label_share: float = 0.05
    # The trial takes gradients twice, for this share of the steps each time.
    trial_share: float = 0.015
    most_trial_steps: int = 8
    # Times the usual norm, so that one odd batch cannot undo the fit.
    gradient_limit: float = 1.5
    # Times the whole model's usual gradient. A weight that the data does not exercise gets only
    # rounding errors, which would otherwise be scaled up to full steps.
    gradient_floor: float = 1e-4
    # The squared error, relative to the last layer's output, that bf16 may add outside the MLPs.
    most_rounding_error: float = 1e-3
    # A pooled or few-class output says little of each token, so the layers are matched as well.
    layer_weight: float = 3.0
    # A table that is also the head stays as it is: training it cost distilgpt2 part of its gain.
    trains_tied_words: bool = False
    # The KL is taken on this many words of a large vocabulary, and the batch's own. A share is
    # drawn evenly, so the student cannot hide probability in words that are never said.
    sampled_words: int = 1024
    even_words_share: float = 0.1

    # SOAP. The shorter and the longer side of a matrix are rotated up to these sizes. Beyond
    # that, the longer side would cost more than both models' passes.
    longest_rotated_sides: tuple[int, int] = 8192, 1536
    factor_memory: float = 0.95
    # A refresh costs the cube of a side, so a longer side than this has it less often.
    refresh_steps: int = 20
    refresh_side: int = 1024
    # Shares of a tensor's usual gradient. Under the first, one is mostly rounding error. Under the
    # second, a direction gets no further boost, and under the third a word's steps shrink.
    least_gradient_share: float = 0.003
    flat_damping: float = 0.3
    rare_word_damping: float = 0.1

    # FURTHER PASSES. Beyond these many over its text, a causal LM writes the rest of the budget.
    most_text_passes: int = 16
    # Each row is changed by a random amount, up to these.
    most_random_words: float = 0.3
    smallest_crop: float = 0.3
    most_overlay: float = 0.5
    most_speed: float = 1.25
    most_noise: float = 0.3


RECIPE = Recipe()
