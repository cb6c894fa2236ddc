"""torchvision's classifiers, such as `resnet18`, as trees of our modules, with their lists of weights."""

# Scripts offer each lower-case callable in here as a model, so there are no others.
import torchvision

from hybrid.vision import rebuilding

globals().update({name: each for name, each in vars(torchvision.models).items() if name.endswith("_Weights")})
globals().update(
    {
        name: rebuilding.building_ours(torchvision.models.get_model_builder(name))
        for name in torchvision.models.list_models(torchvision.models)
    }
)
