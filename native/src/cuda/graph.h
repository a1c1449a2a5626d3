// The launches of one segment at one set of shapes, and the CUDA graph that replays them.
#pragma once

#include "cuda/layout.h"
#include "cuda/program.h"
#include "cuda/tensor_map.h"

namespace kiln::cuda {

// The methods need the device's context to be current. `ports` has the addresses of the inputs and outputs.
class SegmentGraph {
public:
    SegmentGraph(const Program& program, size_t segment, const Layout& layout, Address arena);

    // Builds the graph at first use. Later, only the nodes whose ports have moved are updated.
    void launch(const std::vector<Address>& ports, Stream* stream);
    // Launches the kernels one by one, as a stream that is being captured needs.
    void launch_in_order(const std::vector<Address>& ports, Stream* stream);

private:
    // Each argument has eight bytes. The driver takes as many as the kernel declares, low ones first.
    struct Node {
        KernelNode parameters{};
        std::vector<Address> values;
        std::vector<void*> pointers;
        std::vector<std::pair<size_t, size_t>>
            ports;                          // an argument's position, and the port that it points to
        std::map<size_t, EncodedMap> maps;  // by position: the arguments that are passed as tensor maps
        std::vector<size_t> after;
        bool early_start = false;
        bool is_stale = false;  // its values are not yet those of the executable graph
        GraphNode* handle = nullptr;
    };

    void point_at(const std::vector<Address>& ports);
    void build(bool early_start);

    Context* context_;
    std::vector<Node> nodes_;
    Owned<Graph> graph_;
    Owned<GraphExec> executable_;
};

}  // namespace kiln::cuda
