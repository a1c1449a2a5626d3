// Builds and runs in generation 10's style, and makes the mistakes that programs make.
#include <NvCaffeParser.h>
#include <NvOnnxConfig.h>
#include <NvOnnxParser.h>
#include <NvUffParser.h>

#include <cstring>
#include <memory>
#include <stdexcept>

#include "trt_common.h"

using namespace nvinfer1;

namespace {

Logger logger;

template <class T>
std::unique_ptr<T> own(T* object) {
    CHECK(object);
    return std::unique_ptr<T>(object);
}

struct Build {
    std::unique_ptr<IBuilder> builder = own(createInferBuilder(logger));
    std::unique_ptr<INetworkDefinition> network;
    std::unique_ptr<IBuilderConfig> config;
    std::unique_ptr<nvonnxparser::IParser> parser;

    void begin(const char* model = nullptr) {
        network = own(
            builder->createNetworkV2(1U << static_cast<int>(NetworkDefinitionCreationFlag::kEXPLICIT_BATCH)));
        config = own(builder->createBuilderConfig());
        parser = own(nvonnxparser::createParser(*network, logger));
        CHECK(!model || parser->parseFromFile(model, 2));
    }

    int addProfile(int min, int opt, int max) {
        IOptimizationProfile* profile = builder->createOptimizationProfile();
        profile->setDimensions("x", OptProfileSelector::kMAX, Dims4{max, 3, 16, 16});
        profile->setDimensions("x", OptProfileSelector::kMIN, Dims{4, {min, 3, 16, 16}});
        profile->setDimensions("x", OptProfileSelector::kOPT, Dims4{opt, 3, 16, 16});
        return config->addOptimizationProfile(profile);
    }

    std::unique_ptr<ICudaEngine> finish(const char* path) {
        const auto plan = own(builder->buildSerializedNetwork(*network, *config));
        writeFile(path, plan->data(), plan->size());
        return own(own(createInferRuntime(logger))->deserializeCudaEngine(plan->data(), plan->size()));
    }
};

void profiles(Build& build) {
    build.begin();
    const std::string model = readFile("classifier.onnx");
    CHECK(build.parser->parse(model.data(), model.size()));
    CHECK(build.network->getInput(0)->getDimensions().d[0] == -1);
    CHECK(std::strcmp(build.network->getLayer(0)->getName(), "stem") == 0);
    CHECK(build.network->getLayer(0)->getType() == LayerType::kCONVOLUTION);
    CHECK(!build.builder->buildSerializedNetwork(*build.network, *build.config) && logger.said("profile"));
    CHECK(build.addProfile(3, 2, 1) == -1 && logger.said("inconsistent"));
    CHECK(build.addProfile(1, 2, 4) == 0 && build.addProfile(5, 6, 8) == 1);
    build.config->setFlags(1U << static_cast<int>(BuilderFlag::kFP16));
    CHECK(build.config->getFlag(BuilderFlag::kFP16) && build.config->getFlags() == 1);
    build.config->setMemoryPoolLimit(MemoryPoolType::kWORKSPACE, 1ULL << 33);
    CHECK(build.config->getMaxWorkspaceSize() == 1ULL << 33);
    build.config->setProfilingVerbosity(ProfilingVerbosity::kDETAILED);
    CHECK(build.config->setTimingCache(*own(build.config->createTimingCache(nullptr, 0)), false));

    const auto engine = build.finish("profiles.engine");
    CHECK(engine->getNbIOTensors() == 2 && engine->getNbBindings() == 4);
    CHECK(engine->getTensorIOMode(engine->getIOTensorName(1)) == TensorIOMode::kOUTPUT);
    CHECK(engine->getBindingIndex("y [profile 1]") == 3 && !engine->getIOTensorName(2));
    CHECK(engine->getProfileShape("x", 1, OptProfileSelector::kOPT).d[0] == 6);
    CHECK(engine->getTensorShape("z").nbDims == -1 && logger.said("The choices are 'x', 'y'"));
    CHECK(
        std::strstr(own(engine->createEngineInspector())->getEngineInformation(LayerInformationFormat::kJSON),
                    "\"LayerType\": \"Conv\""));

    const auto context = own(engine->createExecutionContext());
    const DeviceBuffer x(readFile("x")), y(6 * 10 * sizeof(float));
    CHECK(context->setTensorAddress("x", x.data));
    CHECK(!context->enqueueV3(nullptr) && logger.said("Call setInputShape"));
    CHECK(!context->setInputShape("x", Dims4{6, 3, 16, 16}) && logger.said("profile 0 takes"));
    CHECK(context->setInputShape("x", Dims4{3, 3, 16, 16}) && context->allInputDimensionsSpecified());
    CHECK(context->getTensorShape("y").d[0] == 3 && context->getMaxOutputSize("y") == 120);
    CHECK(!context->enqueueV3(nullptr) && logger.said("'y' has no address"));
    CHECK(context->setTensorAddress("y", y.data) && context->enqueueV3(nullptr));
    CHECK(context->setOptimizationProfileAsync(1, nullptr));
    CHECK(!context->enqueueV3(nullptr) && logger.said("profile 1 takes"));
    void* bindings[] = {nullptr, nullptr, x.data, y.data};
    CHECK(context->setBindingDimensions(2, Dims4{6, 3, 16, 16}) && context->executeV2(bindings));
    y.save("profiles.y");
}

void formats(Build& build) {
    build.begin("classifier.onnx");
    CHECK(build.addProfile(1, 2, 4) == 0);
    build.config->setFlag(BuilderFlag::kBF16);
    build.finish("bf16.engine");
    build.begin("fp8.onnx");
    build.config->setFlag(BuilderFlag::kFP8);
    build.finish("fp8.engine");
}

void layers(Build& build) {
    build.begin();
    INetworkDefinition& network = *build.network;
    const float kernel[] = {1, 2, 3, -1, -2, -3}, scales[] = {1, 1, 2, 2}, bias[] = {0.5F, 0};
    const Weights none{DataType::kFLOAT, nullptr, 0};
    ITensor* x = network.addInput("x", DataType::kFLOAT, Dims4{6, 3, 16, 16});
    IConvolutionLayer* conv = network.addConvolutionNd(*x, 2, DimsHW{1, 1}, {DataType::kFLOAT, kernel, 6},
                                                       {DataType::kFLOAT, bias, 2});
    conv->setStrideNd(DimsHW{2, 2});
    CHECK(conv->getStride().h() == 2 && conv->getOutput(0)->getDimensions().d[3] == 8);
    IActivationLayer* leaky = network.addActivation(*conv->getOutput(0), ActivationType::kLEAKY_RELU);
    leaky->setAlpha(0.25F);
    IPoolingLayer* pool = network.addPoolingNd(*leaky->getOutput(0), PoolingType::kMAX, DimsHW{2, 2});
    pool->setStride(DimsHW{2, 2});
    IResizeLayer* resize = network.addResize(*pool->getOutput(0));
    resize->setScales(scales, 4);
    ITensor* sum =
        network.addElementWise(*resize->getOutput(0), *conv->getOutput(0), ElementWiseOperation::kSUM)
            ->getOutput(0);
    ITensor* parts[] = {
        sum, network.addScale(*sum, ScaleMode::kUNIFORM, none, {DataType::kFLOAT, kernel + 2, 1}, none)
                 ->getOutput(0)};
    IShuffleLayer* shuffle = network.addShuffle(*network.addConcatenation(parts, 2)->getOutput(0));
    shuffle->setFirstTranspose(Permutation{{0, 2, 3, 1}});
    shuffle->setReshapeDimensions(Dims2{6, -1});
    shuffle->getOutput(0)->setName("y");
    network.markOutput(*shuffle->getOutput(0));

    CHECK(own(build.builder->buildCudaEngine(network)));
    const auto engine = build.finish("layers.engine");
    const DeviceBuffer input(readFile("x")), y(volume(engine->getTensorShape("y")) * sizeof(float));
    void* bindings[] = {input.data, y.data};
    CHECK(own(engine->createExecutionContext())->executeV2(bindings));
    y.save("layers.y");
}

struct Allocator : IOutputAllocator {
    void* reallocateOutput(const char*, void*, uint64_t size, uint64_t) noexcept override {
        buffer.reset(new DeviceBuffer(size));
        return buffer->data;
    }
    void notifyShape(const char*, const Dims& given) noexcept override { dims = given; }

    std::unique_ptr<DeviceBuffer> buffer;
    Dims dims{};
};

void sizesFromData(Build& build) {
    build.begin("nonzero.onnx");
    const auto engine = build.finish("nonzero.engine");
    const auto context = own(engine->createExecutionContext());
    const float values[] = {0, 5, 0, 7};
    const DeviceBuffer x(std::string(reinterpret_cast<const char*>(values), sizeof values));
    Allocator allocator;
    CHECK(context->getTensorShape("y").d[1] == -1 && context->getMaxOutputSize("y") == -1);
    CHECK(context->setInputTensorAddress("x", x.data) && context->setOutputAllocator("y", &allocator));
    CHECK(context->enqueueV3(nullptr));
    CHECK(allocator.dims.nbDims == 2 && allocator.dims.d[1] == 2 && context->getTensorShape("y").d[1] == 2);
    allocator.buffer->save("nonzero.y");
}

struct BrokenCalibrator : IInt8MinMaxCalibrator {
    int32_t getBatchSize() const noexcept override { return 1; }
    bool getBatch(void**, const char**, int32_t) override {
        if (throws) throw std::runtime_error("the disk is gone");
        return true;
    }
    const void* readCalibrationCache(size_t&) noexcept override { return nullptr; }
    void writeCalibrationCache(const void*, size_t) noexcept override { CHECK(false); }

    bool throws = true;
};

void mistakes(Build& build) {
    build.begin();
    CHECK(!build.parser->parseFromFile("absent.onnx", 0) && build.parser->getNbErrors() == 1);
    CHECK(std::strstr(build.parser->getError(0)->desc(), "absent.onnx") && logger.said("absent.onnx"));
    CHECK(!build.network->addPluginV2(nullptr, 0, 0) && logger.said("addPluginV2 is not supported"));
    CHECK(!own(nvuffparser::createUffParser())->parse("absent.uff", *build.network) &&
          logger.said("absent.uff"));
    const auto caffe = own(nvcaffeparser1::createCaffeParser());
    CHECK(!caffe->parse("absent.prototxt", nullptr, *build.network, DataType::kFLOAT) &&
          logger.said("absent"));
    const auto mean = own(caffe->parseBinaryProto("mean.binaryproto"));
    CHECK(mean->getDimensions().w() == 4 && static_cast<const float*>(mean->getData())[23] == 23);

    build.begin("classifier.onnx");
    build.addProfile(1, 1, 1);
    build.config->setFlag(BuilderFlag::kINT8);
    BrokenCalibrator calibrator;
    build.config->setInt8Calibrator(&calibrator);
    CHECK(!build.builder->buildSerializedNetwork(*build.network, *build.config) &&
          logger.said("the disk is gone"));
    calibrator.throws = false;
    CHECK(!build.builder->buildEngineWithConfig(*build.network, *build.config) &&
          logger.said("binding of 'x' null"));
    ITensor* stale = build.network->getInput(0);
    build.begin();
    CHECK(!stale->getName() && logger.said("after its network was destroyed"));

    const auto runtime = own(createInferRuntime(logger));
    CHECK(!runtime->deserializeCudaEngine("ftrt....", 8) && logger.said("is a TensorRT engine"));
    CHECK(!runtime->deserializeCudaEngine(nullptr, 0) && logger.said("is empty"));
    runtime->setDLACore(0);
    CHECK(logger.said("setDLACore is not supported"));
}

}  // namespace

int main() {
    if (!std::unique_ptr<IBuilder>(createInferBuilder(logger))) return 3;
    Build build;
    for (auto scene : {profiles, formats, layers, sizesFromData, mistakes}) scene(build);
}
