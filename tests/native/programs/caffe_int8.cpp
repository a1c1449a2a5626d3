// caffe_int8 NAME...: for each, parses a Caffe FCN, calibrates, builds in INT8 and runs, in generation 7's
// style.
#include <NvCaffeParser.h>

#include <memory>

#include "trt_common.h"

using namespace nvinfer1;

static Logger gLogger;
static const int kBatch = 2;

class Calibrator : public IInt8EntropyCalibrator {
public:
    Calibrator(const std::string& name, INetworkDefinition* network)
        : mCachePath(name + ".cache"), mImages(readFile("calibration")), mNetwork(network) {}

    int getBatchSize() const override { return kBatch; }

    bool getBatch(void* bindings[], const char* names[], int count) override {
        CHECK(count == 1 && std::string(names[0]) == "data");
        const size_t bytes = kBatch * volume(mNetwork->getInput(0)->getDimensions()) * sizeof(float);
        if (mImages.size() < (batches + 1) * bytes) return false;
        mBuffer.reset(new DeviceBuffer(mImages.substr(batches++ * bytes, bytes)));
        bindings[0] = mBuffer->data;
        return true;
    }

    const void* readCalibrationCache(size_t& length) override {
        mCache = readFile(mCachePath);
        length = mCache.size();
        return length ? mCache.data() : nullptr;
    }

    void writeCalibrationCache(const void* cache, size_t length) override {
        writeFile(mCachePath, cache, length);
    }

    size_t batches = 0;

private:
    std::string mCachePath, mImages, mCache;
    INetworkDefinition* mNetwork;
    std::unique_ptr<DeviceBuffer> mBuffer;
};

static IHostMemory* build(const std::string& name) {
    IBuilder* builder = createInferBuilder(gLogger);
    CHECK(builder && builder->platformHasFastInt8());
    INetworkDefinition* network = builder->createNetwork();
    nvcaffeparser1::ICaffeParser* parser = nvcaffeparser1::createCaffeParser();
    const nvcaffeparser1::IBlobNameToTensor* blobs = parser->parse(
        (name + ".prototxt").c_str(), (name + ".caffemodel").c_str(), *network, DataType::kFLOAT);
    CHECK(blobs && blobs->find("data") == network->getInput(0));
    CHECK(!blobs->find("scores") && gLogger.said("Did you mean 'score'"));
    network->markOutput(*blobs->find("score"));

    Calibrator calibrator(name, network);
    builder->setMaxBatchSize(kBatch);
    builder->setMaxWorkspaceSize(1 << 30);
    builder->setInt8Mode(true);
    builder->setInt8Calibrator(&calibrator);
    IBuilderConfig* config = builder->createBuilderConfig();
    config->setBuilderOptimizationLevel(0);  // on a GPU, timing the tactics would take minutes
    ICudaEngine* engine = builder->buildEngineWithConfig(*network, *config);
    config->destroy();
    CHECK(engine);
    std::printf("%s was built from %zu batches\n", name.c_str(), calibrator.batches);
    network->destroy();
    parser->destroy();
    IHostMemory* plan = engine->serialize();
    engine->destroy();
    builder->destroy();
    return plan;
}

int main(int argc, char** argv) {
    for (int i = 1; i < argc; ++i) {
        const std::string name = argv[i];
        IHostMemory* plan = build(name);
        writeFile(name + ".engine", plan->data(), plan->size());
        IRuntime* runtime = createInferRuntime(gLogger);
        ICudaEngine* engine = runtime->deserializeCudaEngine(plan->data(), plan->size(), nullptr);
        plan->destroy();
        CHECK(engine && engine->hasImplicitBatchDimension() && engine->getMaxBatchSize() == kBatch);
        const Dims dims = engine->getBindingDimensions(engine->getBindingIndex("score"));
        const DimsCHW scores(dims.d[0], dims.d[1], dims.d[2]);
        std::printf("%s has %d classes\n", name.c_str(), scores.c());

        IExecutionContext* context = engine->createExecutionContext();
        const DeviceBuffer input(readFile("input")), output(kBatch * volume(scores) * sizeof(float));
        void* bindings[] = {input.data, output.data};
        CHECK(!context->execute(kBatch + 1, bindings) && gLogger.said("takes 1 to 2"));
        CHECK(context->execute(1, bindings) && context->execute(kBatch, bindings));
        output.save(name + ".scores");
        context->destroy();
        engine->destroy();
        runtime->destroy();
    }
    nvcaffeparser1::shutdownProtobufLibrary();
}
